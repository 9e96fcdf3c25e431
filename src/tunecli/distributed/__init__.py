"""These modules let several processes train one model."""

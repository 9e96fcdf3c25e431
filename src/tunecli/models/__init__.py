"""Loading, quantisation and adapters, and the modules that turn examples into scores."""

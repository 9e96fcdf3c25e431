"""`serve`: OpenAI's HTTP API over trained models. It needs the `serve` extra."""

"""`predict` and `chat`."""

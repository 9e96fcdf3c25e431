"""Reads and writes the run folder. This is the only code that knows its file names."""

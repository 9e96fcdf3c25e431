"""Measures a model on a set of examples, and compares two."""

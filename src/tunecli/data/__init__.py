"""Reads files as rows, rows as records and records as tokens, and groups the examples into steps and micro-batches."""

"""Tokenised rows are cached on disk, split, and drawn into steps."""

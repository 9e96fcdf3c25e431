"""Caches tokenised rows on disk, splits them, and samples each step's examples."""

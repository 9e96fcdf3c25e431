"""Scoring runs examples through a model in micro-batches, on the fast paths that it passes a probe for."""

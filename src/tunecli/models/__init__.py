"""Loads, quantises, adapts and saves models."""

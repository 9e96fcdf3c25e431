"""Inference loads a trained model and generates from it."""

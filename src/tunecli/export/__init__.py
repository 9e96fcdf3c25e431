"""Turns a run into files that other tools serve."""

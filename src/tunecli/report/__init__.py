"""Writes one HTML page about one run or several."""

"""Recognises how a file's rows are laid out, and reads them as records."""

from tunecli.data.shapes.guessing import guess_columns
from tunecli.data.shapes.recognition import UnclearColumns, read_prompt, recognise
from tunecli.data.shapes.shape import Shape

__all__ = ["Shape", "UnclearColumns", "guess_columns", "read_prompt", "recognise"]

"""Reads and writes the run folder. This is the only code that knows its file names."""

from tunecli.runs.folder import RunFolder
from tunecli.runs.record import ModelDescription, RunRecord

__all__ = ["ModelDescription", "RunFolder", "RunRecord"]

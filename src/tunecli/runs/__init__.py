"""The run folder. This is the only code that knows its file names."""

from tunecli.runs.folder import RunFolder
from tunecli.runs.record import FORMAT_VERSION, RunRecord

__all__ = ["FORMAT_VERSION", "RunFolder", "RunRecord"]

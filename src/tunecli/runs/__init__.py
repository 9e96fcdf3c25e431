"""The run folder. This is the only code that knows its file names."""

from tunecli.runs.folder import RunFolder
from tunecli.runs.record import FORMAT_VERSION, ModelDescription, RunRecord

__all__ = ["FORMAT_VERSION", "ModelDescription", "RunFolder", "RunRecord"]

"""The `tensorboard` callback."""

import textwrap
import time
from collections.abc import Mapping
from typing import Any

import yaml

from tunecli.callbacks.trackers import Tracker, settings_of
from tunecli.events import RunStart

_SUFFIX = ".tunecli"


class TensorBoard(Tracker):
    """Writes TensorBoard's event files to `tensorboard/` in the run folder. See [Trackers](trackers.md)."""

    library = "tensorboard"

    _writer: Any = None

    def open(self, event: RunStart) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = event.output / "tensorboard"
        # They hold a run that was replaced, or steps after the checkpoint. The steps that count are written again.
        for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            path.unlink()
        self._writer = EventFileWriter(str(folder.absolute()), flush_secs=5, filename_suffix=_SUFFIX)
        self._write_text("config", 0, yaml.safe_dump(settings_of(event), sort_keys=False, allow_unicode=True))

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._write(step, [{"tag": tag, "simple_value": value} for tag, value in figures.items()])

    def close(self, summary: Mapping[str, Any]) -> None:
        try:
            self._write_text("status", summary["steps"], ": ".join(filter(None, [summary["status"], summary["error"]])))
        finally:
            self._writer.close()

    def _write_text(self, tag: str, step: int, text: str) -> None:
        block = textwrap.indent(text, "    ")  # TensorBoard reads text as Markdown
        tensor = {"dtype": "DT_STRING", "string_val": [block.encode(errors="backslashreplace")]}
        self._write(step, [{"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}])

    def _write(self, step: int, values: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))

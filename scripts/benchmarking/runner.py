"""Runs gpu-check's tests and jobs in other processes, and ends each one by the deadline."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GRACE = 10  # seconds for pytest to sum up, once it is interrupted
NO_TIME = "left out: no time"


class Runner:
    worker = ("-m", "benchmarking.jobs")

    def __init__(self, seconds: float, scratch: Path, output: Path) -> None:
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        self.scratch, self.output, self.site, self.log = scratch, output, scratch / "site", output / "jobs.log"
        path = [ROOT / "src", ROOT / "scripts", self.site, *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # an image's plug-ins may import anything
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],  # TRL would take all
        }
        self._spare: subprocess.Popen | None = None

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        if self._spare:
            _end(self._spare)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def job(self, job: dict) -> dict:
        """Runs a job in a fresh process. One that hangs takes a third of the time, and leaves the rest to others."""
        if (limit := min(self.seconds_left, self.seconds / 3)) <= 0:
            return {"outcome": NO_TIME}
        result = self.scratch / "result.json"
        result.unlink(missing_ok=True)
        process, self._spare = self._spare or self._start(self.worker, self.log), None
        try:
            if _cores() >= 4:  # the next one imports meanwhile, where that slows nothing down
                self._spare = self._start(self.worker, self.log)
            process.communicate(json.dumps(job | {"result": str(result), "scratch": str(self.scratch)}), limit)
        except subprocess.TimeoutExpired:
            return {"outcome": NO_TIME if self.seconds_left <= 0 else f"stopped after {limit:.0f} s"}
        finally:
            _end(process)
        if not result.exists():
            return {"outcome": f"failed: exit status {process.returncode}; see {self.log.name}"}
        return json.loads(result.read_text())

    def tests(self, arguments: list[str], share: float, *, has_xdist: bool) -> tuple[bool, str]:
        """Runs pytest for at most that share of the time, and returns whether all passed, and its summary."""
        if (limit := min(self.seconds_left - GRACE, self.seconds * share)) <= 0:
            return False, NO_TIME
        workers, log = min(8, _cores() // 2), self.output / "tests.log"
        spread = ["-p", "xdist.plugin", f"-n{workers}", "--dist=worksteal"] if has_xdist and workers > 1 else []
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={self.scratch / 'tests'}"]
        process, cut = self._start(["-m", "pytest", *options, *spread, *arguments], log), ""
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            cut = f"stopped after {limit:.0f} s, and the rest left out: "
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            _end(process)
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
        summary = next((line for line in reversed(lines) if line.startswith("=")), lines[-1])
        return process.returncode == 0, cut + summary.strip("= ")

    def _start(self, arguments: list[str] | tuple[str, ...], log: Path) -> subprocess.Popen:
        with log.open("a") as file:
            streams = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file, "text": True}
            return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=self.environment, **streams)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver outlives a kill
        process.wait(5)

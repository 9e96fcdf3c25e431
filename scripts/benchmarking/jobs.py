"""One of gpu-check's jobs, in a process of its own. It imports first, and then reads the job from standard input."""

import json
import re
import sys
import tempfile
import time
import traceback
from importlib.metadata import distributions
from pathlib import Path

import torch
from accelerate.utils import release_memory
from accelerate.utils.memory import should_reduce_batch_size
from transformers import TrainerCallback

import tunecli.training.run  # noqa: F401 (imported while the job before runs)
from benchmarking import contestants
from benchmarking.contestants import DEVICE, now
from benchmarking.random_models import write_model
from benchmarking.workloads import BATCH_SIZE
from tunecli.errors import first_line
from tunecli.models.devices import free_memory, peak_memory

LIBRARIES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "trl", "datasets", "liger-kernel")
SLOWED = re.compile(r"\b(is|are) off\b|^Memory ran out")


class Stopwatch:
    """Times the steps after the warm-up, and waits for the device only at their two ends."""

    def __init__(self, case: dict) -> None:
        self.warm_up, self.last, self.steps = case["warm_up"], case["warm_up"] + case["steps"], 0
        self.result = {"seconds": 0.0, "notes": []}

    def step(self) -> None:
        self.steps += 1
        if self.steps == self.warm_up:
            self.result["seconds"] -= now()
            if DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
        elif self.steps == self.last:
            self.result["seconds"] += now()
            self.result["bytes"] = peak_memory(DEVICE)

    def read(self) -> dict:
        if self.steps != self.last:
            raise RuntimeError(f"it took {self.steps} steps instead of {self.last}")
        return self.result


class TunecliWatch(Stopwatch):
    has_reference = False

    def on_step_end(self, event) -> None:
        self.step()

    def on_progress(self, event) -> None:
        """DPO's reference is scored ahead, from step 2 on. The timed steps' part counts, as it does in the peers'."""
        if event.task == "Reference scores" and (step := event.done + 1) in (self.warm_up, self.last):
            self.result["seconds"] += now() if step == self.last else -now()
            self.has_reference = True

    def on_run_start(self, event) -> None:
        if event.config["train"]["activation_checkpointing"]:
            self.result["notes"].append("Checkpointed.")

    def on_notice(self, event) -> None:
        if SLOWED.search(event.message) and event.message not in self.result["notes"]:
            self.result["notes"].append(event.message)


class TrlWatch(Stopwatch, TrainerCallback):
    def on_step_end(self, *arguments, **options) -> None:
        self.step()


def time_tunecli(case: dict, folder: str) -> dict:
    contestants.run_tunecli(case | {"train": {"shuffle": False}}, folder, [watch := TunecliWatch(case)])
    if case["method"] == "dpo" and not watch.has_reference:
        raise RuntimeError("the reference scores were not timed")
    return watch.read()


def time_peer(case: dict, folder: str) -> dict:
    """Does what a user would when memory runs out: halves the rows in a pass, and at last checkpoints."""
    most = 1 if DEVICE.type == "cpu" else BATCH_SIZE // (2 if case["method"] == "dpo" else 1)
    tries = [(most >> halvings, False) for halvings in range(most.bit_length())] + [(1, True)]
    for at_once, checkpointing in tries:
        try:
            result = _time_peer(case | {"at_once": at_once, "checkpointing": checkpointing}, folder)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                raise
        else:
            note = f"Memory ran out, so {at_once} at a time{', checkpointed' * checkpointing}."
            return result | {"notes": [note] * ((at_once, checkpointing) != tries[0])}
        release_memory()  # outside the handler, whose traceback holds the model
    return {"outcome": "out of memory"}


def _time_peer(case: dict, folder: str) -> dict:
    if case["tool"] == "plain":
        contestants.run_plain(case, folder, (watch := Stopwatch(case)).step)
        return watch.read()
    settings = {
        "per_device_train_batch_size": case["at_once"],
        "gradient_accumulation_steps": BATCH_SIZE // case["at_once"],
        "gradient_checkpointing": case["checkpointing"],
        "train_sampling_strategy": "sequential",
        "use_liger_kernel": case["tool"] == "liger",
    }
    contestants.run_trl(case | {"trl": settings}, folder, [watch := TrlWatch(case)])
    return watch.read()


def profile(case: dict, folder: str) -> dict:
    """Profiles the two steps after the warm-up."""
    output, warm_up = Path(case["output"]), case["warm_up"]

    def write(done: torch.profiler.profile) -> None:
        orders = ["self_device_time_total"] * (DEVICE.type == "cuda") + ["self_cpu_time_total"]
        tables = [f"By {by}\n{done.key_averages().table(by, row_limit=40, max_name_column_width=90)}" for by in orders]
        (output / "profile.txt").write_text("\n".join(tables), encoding="utf-8")
        done.export_chrome_trace(str(output / "trace.json.gz"))

    class Steps:
        def on_step_end(self, event) -> None:
            profiler.step()

    schedule = torch.profiler.schedule(wait=warm_up - 1, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        contestants.run_tunecli(case | {"train": {"shuffle": False, "max_steps": warm_up + 2}}, folder, [Steps()])
    return {}


def describe(case: dict, folder: str) -> dict:
    versions = {name: next(iter(distributions(name=name)), None) for name in LIBRARIES}
    return {
        "is_cuda": DEVICE.type == "cuda",
        "free_bytes": free_memory(DEVICE),
        "versions": {name: found.version for name, found in versions.items() if found},
    } | contestants.run_matmul(case, folder)


def build(case: dict, folder: str) -> dict:
    write_model(case["size"], Path(case["model"]), DEVICE)
    return {}


def run(job: dict) -> dict:
    """Returns the job's figures, or an `outcome` that says why there are none."""
    runner = {"describe": describe, "build": build, "profile": profile, "tunecli": time_tunecli}
    try:
        with tempfile.TemporaryDirectory(dir=job["scratch"]) as folder:
            return runner.get(job["tool"], time_peer)(job, folder)
    except Exception as error:
        traceback.print_exc()
        return {"outcome": f"failed: {type(error).__name__}: {first_line(error)}"}


if __name__ == "__main__":
    if line := sys.stdin.readline():
        print(f"\n== {time.strftime('%X')} {line}", flush=True)
        job = json.loads(line)
        Path(job["result"]).write_text(json.dumps(run(job)))

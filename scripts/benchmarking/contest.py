"""What gpu-check measures, in which order, and what it leaves out on this machine."""

import itertools
import json
import math
import shutil
from statistics import median

from benchmarking.random_models import count_tokens, count_weights, weight_bytes
from benchmarking.runner import Runner
from benchmarking.table import Case, Table
from benchmarking.workloads import BATCH_SIZE, read_rows, write_workloads

WARM_UP = 2  # steps, which take the compiling, the probe and the allocator's growth
HEADROOM = 2**31  # that training needs beside the weights, at the least
NEEDS = {"trl": ["trl", "datasets"], "liger": ["trl", "datasets", "liger-kernel"], "qlora": ["bitsandbytes"]}


def cases_of(sizes: list[str]) -> list[Case]:
    """Returns the cases, the most important first."""
    trainings = itertools.product(["lora", "qlora"], ["sft", "dpo"])
    return [Case(size, *training) for training in trainings for size in sorted(set(sizes))]


class Contest:
    def __init__(self, runner: Runner, table: Table, machine: dict, steps: int, runs: int) -> None:
        self.runner, self.table, self.machine, self.steps, self.runs = runner, table, machine, steps, runs
        self._built: dict[str, dict] = {}
        count = (WARM_UP + steps) * BATCH_SIZE
        instruct, _, pairs = write_workloads(runner.scratch, scale=math.ceil(count / 16))
        self._data = {"sft": instruct, "dpo": pairs}
        for path in self._data.values():
            path.write_text("".join(json.dumps(row) + "\n" for row in read_rows(path)[:count]))

    def run(self, cases: list[Case]) -> None:
        """tunecli and the plain loop come first in every case, and then TRL and Liger get the time that is left."""
        self.table.say(
            "Method",
            f"Each tool trains on the same rows, {BATCH_SIZE} a step, in a fresh process. Speed and memory are those "
            f"of steps {WARM_UP + 1} to {WARM_UP + self.steps}. Padding isn't counted, and a pair's prompt only once.",
        )
        self.table.say("Profile", "not reached")
        to_profile = True
        for _, group in itertools.groupby(cases, lambda case: (case.adapter, case.method)):
            alike = list(group)
            for case, tool in itertools.product(alike, ["tunecli", "plain"]):
                self.table.add(case, tool, self._measure(case, tool))
            if to_profile and (done := [case for case in alike if "speed" in self.table.results[case, "tunecli"]]):
                to_profile = False
                self._profile(max(done, key=lambda case: weight_bytes(case.size)))
        for case, tool in itertools.product(cases, ["trl", "liger"]):
            self.table.add(case, tool, self._measure(case, tool))

    def _profile(self, case: Case) -> None:
        result = self.runner.job(self._job(case, "profile") | {"output": str(self.runner.output)})
        files = f"two steps of {', '.join(case)}, in profile.txt and trace.json.gz"
        self.table.say("Profile", result.get("outcome", files))

    def _measure(self, case: Case, tool: str) -> dict:
        if reason := self._obstacle(case, tool):
            return {"outcome": f"skipped: {reason}"}
        if case.size not in self._built:
            self._built[case.size] = self._build(case)
        if "outcome" in self._built[case.size]:
            return self._built[case.size]
        results = []
        for _ in range(self.runs):
            if "outcome" in (result := self.runner.job(self._job(case, tool))):
                return result
            results.append(result)
        seconds, peak = (median(each[key] for each in results) for key in ("seconds", "bytes"))
        speed = count_tokens(read_rows(self._data[case.method])[WARM_UP * BATCH_SIZE :]) / seconds
        # As in scripts/benchmark: the frozen layers' products, forward and backward, and in DPO for the reference.
        flops = 2 * count_weights(case.size)[1] * (3 if case.method == "dpo" else 2)
        share = speed * flops * self.machine["seconds"] / self.machine["flops"]
        notes = list(dict.fromkeys(note for each in results for note in each["notes"]))
        return {"speed": speed, "bytes": peak, "share": share, "notes": notes}

    def _obstacle(self, case: Case, tool: str) -> str | None:
        needs = NEEDS.get(tool, []) + NEEDS.get(case.adapter, [])
        if absent := [name for name in needs if name not in self.machine["versions"]]:
            return f"needs {' and '.join(absent)}"
        if tool == "liger" and not self.machine["is_cuda"]:
            return "needs a GPU"
        if (size := weight_bytes(case.size, case.adapter)) + HEADROOM > self.machine["free_bytes"]:
            return f"{size / 2**30:.1f} GiB of weights leave no room to train"
        return None

    def _build(self, case: Case) -> dict:
        if (size := weight_bytes(case.size) + HEADROOM) > shutil.disk_usage(self.runner.scratch).free:
            return {"outcome": f"skipped: needs {size / 2**30:.0f} GiB of disk; set TMPDIR"}
        result = self.runner.job(self._job(case, "build"))
        return result and {"outcome": f"{result['outcome']} (building the model)"}

    def _job(self, case: Case, tool: str) -> dict:
        paths = {"model": str(self.runner.scratch / case.size), "data": str(self._data[case.method])}
        return case._asdict() | paths | {"tool": tool, "warm_up": WARM_UP, "steps": self.steps}

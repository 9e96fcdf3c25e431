"""scripts/gpu-check: its jobs on a tiny model, and its order, deadline and wheels on stand-ins."""

import gzip
import json
import time
from zipfile import ZipFile

import pytest
import torch
from benchmarking import contestants, jobs, random_models, wheels, workloads
from benchmarking.contest import Contest, cases_of
from benchmarking.runner import NO_TIME, Runner
from benchmarking.table import Case, Table
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tests import tiny
from tunecli.events import Events, Progress

T4 = {"is_cuda": True, "free_bytes": 14.6 * 2**30, "flops": 40e12, "seconds": 1, "versions": {"bitsandbytes": "1"}}


def contest(folder, job, machine, cases):
    """Runs a contest whose jobs are calls of `job`, and returns the table's cells by model, training and tool."""
    runner, table = Runner(60, folder, folder), Table(folder / "table.md", cases)
    runner.job = job
    Contest(runner, table, machine, steps=1, runs=1).run(cases)
    return cells(table.path)


def cells(path):
    rows = [line[2:-2].split(" | ") for line in path.read_text().splitlines() if line.startswith("|")]
    return {tuple(row[:3]): row[3:] for row in rows[2:]}


def test_every_tool_is_timed_and_tunecli_is_profiled(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "turn", lambda role, rng, *_, long=workloads.turn: long(role, rng, 5, 15))
    machine = T4 | {"is_cuda": False, "versions": dict.fromkeys(["trl", "datasets", "liger-kernel"])}
    cases = [Case("tiny", "lora", "dpo")]
    table = contest(tmp_path, lambda job: jobs.run(job | {"scratch": tmp_path}), machine, cases)
    *timed, liger = table.values()
    assert [row for row in timed if not (row[0] and int(row[0].replace(",", "")) > 0)] == []
    assert len(timed) == 3 and liger[-1] == "skipped: needs a GPU"
    assert ("_NativePassBackward" if tiny.HAS_KERNELS else "_ProjectBackward") in (tmp_path / "profile.txt").read_text()
    assert json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]


def test_a_small_card_skips_what_cannot_fit_and_goes_on_after_a_failure(tmp_path, monkeypatch):
    asked = []

    def job(job):
        asked.append((job["tool"], job["size"], job["adapter"], job["method"]))
        if job["tool"] in ("build", "profile"):
            return {}
        if job["tool"] == "tunecli":
            return {"seconds": 1, "bytes": 2**30, "notes": ["Triton's glu is off."]}
        return {"outcome": "out of memory"} if job["size"] == "8b" else {"seconds": 4, "bytes": 2**31, "notes": []}

    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Disk", (), {"free": 2**40}))
    table = contest(tmp_path, job, T4, cases_of(["8b", "1b"]))
    assert asked[:4] == [(tool, "1b", "lora", "sft") for tool in ("build", "tunecli", "plain", "profile")]
    assert table["1b", "sft, lora", "tunecli"][-1] == "Triton's glu is off."
    assert table["1b", "dpo, qlora", "transformers and peft"][3:5] == ["4.0x", "0.50"]
    assert table["1b", "sft, lora", "TRL"][-1] == "skipped: needs trl and datasets"
    assert table["8b", "sft, lora", "tunecli"][-1] == "skipped: 15.0 GiB of weights leave no room to train"
    assert table["8b", "sft, qlora", "transformers and peft"][-1] == "out of memory"
    assert table["8b", "dpo, qlora", "tunecli"][1] == "1.0"


def test_a_run_that_is_cut_off_keeps_its_rows(tmp_path):
    def job(job):
        if job["tool"] == "plain":
            raise KeyboardInterrupt
        return {} if job["tool"] == "build" else {"seconds": 1, "bytes": 2**30, "notes": []}

    with pytest.raises(KeyboardInterrupt):
        contest(tmp_path, job, T4, [Case("tiny", "lora", "sft")])
    ours, *others = cells(tmp_path / "table.md").values()
    assert ours[1] == "1.0" and {row[-1] for row in others} == {"not reached"}


def test_no_job_outlasts_the_deadline(tmp_path):
    with Runner(1.2, tmp_path, tmp_path) as runner:
        runner.worker = ("-c", "import time; time.sleep(60)")
        outcomes = [runner.job({})["outcome"] for _ in range(4)]
    assert outcomes[0].startswith("stopped after") and outcomes[-1] == NO_TIME
    assert time.monotonic() < runner.deadline + 20


@pytest.mark.parametrize("cores", [2, 16])
def test_a_job_that_crashes_says_so_and_the_next_one_runs(cores, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarking.runner._cores", lambda: cores)
    worker = "import json; job = json.loads(input()); json.dump(job['answer'], open(job['result'], 'w'))"
    with Runner(60, tmp_path, tmp_path) as runner:
        runner.worker = ("-c", worker)
        results = [runner.job(job) for job in ({"answer": 1}, {}, {"answer": 3})]
    assert results == [1, {"outcome": "failed: exit status 1; see jobs.log"}, 3]


@pytest.mark.parametrize(("fits", "note"), [(8, []), (2, ["Memory ran out, so 2 at a time."]), (0, None)])
def test_a_peer_that_runs_out_of_memory_takes_fewer_rows(fits, note, monkeypatch):
    def run(case, folder):
        if case["at_once"] > fits:
            raise torch.OutOfMemoryError
        return {"notes": []}

    monkeypatch.setattr(jobs, "DEVICE", torch.device("cuda"))
    monkeypatch.setattr(jobs, "_time_peer", run)
    assert jobs.time_peer({"method": "sft"}, "") == ({"notes": note} if fits else {"outcome": "out of memory"})


def test_tunecli_is_timed_on_its_steps_and_their_reference_scores_and_its_fallbacks_are_kept(monkeypatch):
    clock, watch = [0], jobs.TunecliWatch({"warm_up": 2, "steps": 3})
    monkeypatch.setattr(jobs, "now", lambda: clock[0])
    events = Events([watch])
    for message in ("40 rows.", "Flash attention is off, and a slower kernel runs instead: no kernel image."):
        events.say(message)
    for done in range(1, 5):
        clock[0] += 1
        events.emit(Progress("Reference scores", done, 4))
    for seconds in (500, 50, 10, 10, 10):
        clock[0] += seconds
        watch.on_step_end(None)
    assert (watch.read()["seconds"], watch.read()["notes"]) == (33, [message])


@pytest.mark.parametrize(("size", "billions"), [("1b", 1.24), ("8b", 8.03)])
def test_the_random_models_have_llamas_tensors(size, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**random_models.SHAPES[size]))
    shapes = {name: shape for part in random_models.tensor_shapes(size) for name, shape in part.items()}
    assert shapes == {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert round(sum(random_models.count_weights(size)) / 1e9, 2) == billions


def test_tokens_are_counted_as_the_tokenizer_does_and_no_row_is_cut(tmp_path):
    random_models.write_model("tiny", tmp_path, "cpu")
    tokenizer, rows = (
        AutoTokenizer.from_pretrained(tmp_path),
        workloads.read_rows(workloads.write_workloads(tmp_path)[-1]),
    )
    prompt, chosen, rejected = (
        [len(tokenizer.apply_chat_template(row["prompt"] + row.get(side, []))["input_ids"]) for row in rows]
        for side in (None, "chosen", "rejected")
    )
    assert random_models.count_tokens(rows) == sum(chosen) + sum(rejected) - sum(prompt)
    assert max(chosen + rejected) <= contestants.MAX_LENGTH


def write_wheel(folder, name, version, requires=(), files=()):
    with ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        for file in files or [f"{name}/__init__.py"]:
            wheel.writestr(file, "")
    return path


def test_only_the_wheels_that_the_image_lacks_are_unpacked(tmp_path):
    write_wheel(tmp_path, "absent", "1", ["pluggy>=900", "pytest>=900; extra == 'test'"])
    write_wheel(tmp_path, "pluggy", "900")
    write_wheel(tmp_path, "pytest", "900")
    assert wheels.unpack(tmp_path, site := tmp_path / "site") == ["absent 1", "pluggy 900"]
    assert sorted(path.parent.name for path in site.glob("*/__init__.py")) == ["absent", "pluggy"]


def test_bitsandbytes_keeps_the_kernels_of_one_cuda(tmp_path):
    files = [f"libbitsandbytes_{each}.so" for each in ("cpu", "cuda130", "cuda128", "rocm70")]
    wheels.keep_kernels(path := write_wheel(tmp_path, "bitsandbytes", "1", files=files), 13)
    with pytest.raises(SystemExit, match="no kernels for CUDA 12"):
        wheels.keep_kernels(path, 12)
    with ZipFile(path) as wheel:
        assert wheel.namelist()[1:] == files[:2]

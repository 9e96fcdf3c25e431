"""A run folder of each format version, as that version wrote it, must open and resume. The folders never change.

They hold no weights: tensors.json has each file's names and shapes, and the values are drawn here.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

import tunecli
from tests import oracle, tiny
from tunecli.runs.record import FORMAT_VERSION

FORMATS = Path(__file__).parent / "formats"
ROWS = tiny.answer_rows(8)


def drawn(name, shape):
    if name.startswith("optimizer/step/"):
        return torch.tensor(1.0)
    weight = name.rpartition("/")[2].replace(".default", "")  # the same in the checkpoint and in its adapter
    values = 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(weight.encode())))
    return values.square() if "exp_avg_sq" in name else values


def restore(version, model, place):
    """The run, stopped after its first step of two."""
    run = Path(shutil.copytree(FORMATS / str(version), place / "run"))
    tiny.write_rows(place / "rows.jsonl", ROWS)
    for path in (path for path in run.rglob("*") if path.is_file()):
        path.write_text(path.read_text().replace("MODEL", str(model)).replace("PLACE", str(place)))
    for file, shapes in json.loads((run / "tensors.json").read_text()).items():
        save_file({name: drawn(name, shape) for name, shape in shapes.items()}, run / file)
    (checkpoint,) = run.glob("checkpoints/*")
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in checkpoint.iterdir()}
    (checkpoint / "checksums.json").write_text(json.dumps({"format_version": version, "sha256": digests}))
    return run, checkpoint


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stopped_run_resumes_and_evaluates(model, tmp_path, version):
    run, checkpoint = restore(version, model, tmp_path)
    saved, tokenizer = oracle.load_tuned(model, checkpoint), AutoTokenizer.from_pretrained(model)
    scores = [oracle.answer_logprobs(saved, tokenizer, row["prompt"], row["completion"]) for row in ROWS[4:]]
    first = tiny.step_lines({"output": run})

    result = tunecli.train(run / "config.yaml", resume=True, quiet=True)
    *before, second = tiny.step_lines(result)
    assert (before, result["status"], result["examples"]) == (first, "finished", 8)
    assert second["loss"] == pytest.approx(-torch.cat(scores).mean().item(), rel=1e-5)
    loss = tunecli.evaluate(run, quiet=True)["metrics"]["loss"]
    assert loss["tuned"] == pytest.approx(result["eval_after"]["loss"])

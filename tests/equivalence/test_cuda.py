"""The fast paths on a GPU equal the plain ones. scripts/gpu-check runs these."""

import warnings
from importlib.util import find_spec

import pytest
import torch

from tests import oracle, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
UNSHARED = [{"text": f"{index} {row['prompt']} {row['completion']}"} for index, row in enumerate(tiny.answer_rows(8))]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1), ("fp16", 0.1)])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(
    ("method", "kind", "rows"),
    [("sft", "lora", UNSHARED), ("dpo", "dora", None), ("orpo", "qlora", None)],
    ids=["unshared", "shared", "quantised"],
)
def test_fast_equals_plain(train, model_of, tmp_path, method, kind, rows, architecture, precision, tolerance):
    if kind == "qlora" and not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs sm80")
    base, notices = model_of(architecture), tiny.Notices()
    start = oracle.make_adapter(base, tmp_path / "start", use_dora=kind == "dora")
    keys = {"model": base, "adapter__from": start, "adapter__type": kind, "train__precision": precision}
    if precision == "fp16":
        keys["train__loss_scale"] = 256  # a dynamic one may skip other steps on one path than on the other
    fast, plain = (
        train(rows, method, train__device="cuda", train__fast=is_fast, listeners=[notices], **keys, **tiny.PLAIN_SGD)
        for is_fast in (True, False)
    )
    assert fast["fast_paths"] == ["chunked head", "packing", "fused layers"]
    assert not notices.mention("a slower kernel runs")
    tensors = [oracle.saved_tensors(folder) for folder in (start, plain["output"], fast["output"])]
    assert oracle.update_error(*tensors) < tolerance


def test_offloading_changes_nothing(train, model, tmp_path):
    start = oracle.make_adapter(model, tmp_path / "start")
    keys = {"adapter__from": start, "train__device": "cuda"} | tiny.PLAIN_SGD
    runs = [train(train__activation_checkpointing=value, **keys)["output"] for value in (False, "offload")]
    assert oracle.update_error(*map(oracle.saved_tensors, (start, *runs))) < 1e-4


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_step_waits_once(train, method, recwarn):
    class Waits(list):
        def on_step_end(self, event):
            self.append(sum("synchronizing CUDA operation" in str(each.message) for each in recwarn))
            warnings.simplefilter("always")  # here, since a command silences libraries
            torch.cuda.set_sync_debug_mode("warn" if event.step == 2 else "default")

    keys = {"train__device": "cuda", "train__precision": "auto", "train__micro_batch_tokens": 50, "data__eval": "none"}
    train(None, method, train__batch_size=2, listeners=[waits := Waits()], **keys)
    assert waits[2] - waits[1] == 1

"""The fast paths on a GPU equal the plain ones. scripts/gpu-check runs these."""

from importlib.util import find_spec

import pytest
import torch

from tests import oracle, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
UNSHARED = [{"text": f"{index} {row['prompt']} {row['completion']}"} for index, row in enumerate(tiny.answer_rows(8))]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(
    ("method", "kind", "rows"),
    [("sft", "lora", UNSHARED), ("dpo", "dora", None), ("orpo", "qlora", None)],
    ids=["varlen", "flex", "quantised"],
)
def test_fast_equals_plain(train, model_of, tmp_path, method, kind, rows, architecture, precision, tolerance):
    if kind == "qlora" and not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    base, notices = model_of(architecture), tiny.Notices()
    start = oracle.make_adapter(base, tmp_path / "start", use_dora=kind == "dora")
    keys = {"model": base, "adapter__from": start, "adapter__type": kind, "train__precision": precision}
    fast, plain = (
        train(rows, method, train__device="cuda", train__fast=is_fast, listeners=[notices], **keys, **tiny.PLAIN_SGD)
        for is_fast in (True, False)
    )
    assert fast["fast_paths"] == ["chunked head", "packing", "fused layers"]
    assert not notices.mention("kernels are off")
    tensors = [oracle.saved_tensors(folder) for folder in (start, plain["output"], fast["output"])]
    assert oracle.update_error(*tensors) < tolerance

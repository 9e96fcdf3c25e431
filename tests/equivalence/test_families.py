"""Each family trains as plain transformers and peft train the checkpoint's own class."""

import functools
import shutil

import pytest
import torch

from tests import families, oracle, tiny
from tests.stopping import resume, stop_at

ROWS = tiny.answer_rows(6)


@pytest.fixture(scope="module")
def run_of(family_of, tmp_path_factory):
    """Two SGD steps with the default adapter, and a checkpoint between them."""

    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp("run")
        settings = {key.removeprefix("train__"): value for key, value in tiny.PLAIN_SGD.items()}
        settings |= {"batch_size": 3, "precision": "fp32", "device": "cpu", "save_every": 1}
        config = {"model": str(family_of(name)), "data": str(tiny.write_rows(folder / "rows.jsonl", ROWS))}
        stop_at(config := config | {"train": settings, "output": str(folder / "run")}, 1)
        first = shutil.copytree(folder / "run/checkpoints/step-1", folder / "first")
        return first, resume(config)

    return run


@pytest.mark.parametrize("name", families.FAMILIES)
def test_stock_peft_loads_the_adapter_and_takes_the_same_step(run_of, family_of, name):
    first, run = run_of(name)  # after one step B is not zero, so A has a gradient too
    (step,), expected = oracle.train(family_of(name), ROWS[3:], "sft", adapter=first)
    assert tiny.losses_and_norms(run)[2:] == pytest.approx(step, rel=1e-4)
    assert oracle.update_error(oracle.saved_tensors(first), expected, oracle.saved_tensors(run["output"])) < 1e-4


@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_default_adapter_is_on_the_language_models_linear_layers(run_of, family_of, name):
    model = oracle.load_base(family_of(name))
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = {key for key, module in model.named_modules() if module in inside and isinstance(module, torch.nn.Linear)}
    adapted = {
        key.removeprefix("base_model.model.").partition(".lora_")[0] for key in oracle.saved_tensors(run_of(name)[0])
    }
    assert adapted == {key for key in linear if ".router" not in key}

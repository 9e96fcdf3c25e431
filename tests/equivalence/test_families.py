"""Each family trains as plain transformers and peft train the checkpoint's own class, and as docs/models.md says."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests import families, oracle, tiny
from tunecli.config.schema import ModelSettings
from tunecli.export.llama_cpp.families import gguf_refusal
from tunecli.models.structure import routers
from tunecli.tasks.loading import open_model

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
ROWS = tiny.answer_rows(4)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family(train, family_of, tmp_path, pytestconfig, name):
    # After one step B is not zero, so A has a gradient too.
    base, first = family_of(name), tmp_path / "first"
    keeper = SimpleNamespace(on_save=lambda event: event.step == 1 and shutil.copytree(event.path, first))
    run = train(ROWS, model=base, listeners=[keeper], train__batch_size=2, train__save_every=1, **tiny.PLAIN_SGD)
    start = oracle.saved_tensors(first)

    (step,), expected = oracle.train(base, ROWS[2:], "sft", adapter=first)
    assert tiny.losses_and_norms(run)[2:] == pytest.approx(step, rel=1e-4)
    assert oracle.update_error(start, expected, oracle.saved_tensors(run["output"])) < 1e-4

    model = oracle.load_base(base)
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = [key for key, module in model.named_modules() if module in inside and isinstance(module, torch.nn.Linear)]
    adapted = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in start}
    assert adapted == {key for key in linear if ".router" not in key}

    row, page = table_row(name, base, model, run), PAGE.read_text(encoding="utf-8")
    (written,) = re.findall(rf"^\| `{name}` \|.*", page, re.MULTILINE)
    if pytestconfig.getoption("update_docs"):
        PAGE.write_text(page.replace(written, row), encoding="utf-8")
    else:
        assert written == row, "Run scripts/test tests/equivalence/test_families.py --update-docs."


def table_row(name, folder, model, run):
    base = open_model(ModelSettings(name=str(folder)))
    marks = [base.takes_pictures, routers(model), not gguf_refusal(base.config)]
    pictures, experts, gguf = ("yes" if mark else "no" for mark in marks)
    cells = [f"`{name}`", f"`{type(model).__name__}`", pictures, experts, ", ".join(run["fast_paths"]), gguf]
    return f"| {' | '.join(cells)} |"


def test_the_table_has_no_other_family():
    assert re.findall(r"^\| `(\w+)` \| `\w+For", PAGE.read_text(encoding="utf-8"), re.MULTILINE) == [*families.FAMILIES]

"""Runs the Colab notebook's cells, with its `!tunecli` lines in this process and stand-ins for Colab and pip."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from tests import oracle, tiny
from tunecli.cli import main

NOTEBOOK = Path(__file__).parent.parent / "notebooks" / "colab.ipynb"


@pytest.mark.parametrize("data", ["", "my rows.jsonl"], ids=["sample", "own rows"])
def test_the_cells_run(data, model, tmp_path, monkeypatch):
    installed, downloaded = [], []

    def shell(line):
        program, *arguments = shlex.split(line)
        if program == "pip":
            installed.append(arguments[-1])
            return
        assert program == "tunecli" and installed
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        assert caught.value.code == 0, line

    monkeypatch.chdir(tmp_path)
    tiny.write_rows("my rows.jsonl", tiny.answer_rows(40))
    files = SimpleNamespace(upload=lambda: {"tunecli (1).zip": b""}, download=downloaded.append)
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(files=files))
    names = {"shell": shell}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":  # IPython fills in a command's braces as an f-string does
            exec(re.sub(r"(?m)^[!%](.*)", lambda line: f"shell(f{line[1]!r})", "".join(cell["source"])), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names |= {
                "MODEL": str(model),
                "DATA": data,
                "SETTINGS": names["SETTINGS"] + " train.max_steps=2 data.eval=0.05",
            }

    assert installed == ["./tunecli (1).zip"]
    for archive, folder in zip(downloaded, ("adapter", "whole"), strict=True):
        shutil.unpack_archive(archive, folder)
    tuned = oracle.load_tuned(model, "adapter").merge_and_unload().state_dict()
    merged = AutoModelForCausalLM.from_pretrained("whole").state_dict()
    assert oracle.update_error(oracle.load_base(model).state_dict(), tuned, merged) < 1e-2

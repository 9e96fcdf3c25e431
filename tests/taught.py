"""A task that a tiny model learns in seconds, and the command line in this process."""

import functools
import io
import random
import sys

import pytest

import tunecli
from tests import tiny
from tunecli.cli import main

SOUNDS = {"cat": "red tree", "dog": "green", "bird": "=1+1"}
SYSTEM = "Name it."


def sound_rows(count, seed):
    rng = random.Random(seed)
    animals = [list(SOUNDS)[index % 3] for index in range(count)]
    return [
        {"prompt": f"{rng.choice(['a', 'the', 'big'])} {seed}{index} {animal}", "completion": SOUNDS[animal]}
        for index, animal in enumerate(animals)
    ]


@functools.cache
def _train_sounds(folder):
    folder.mkdir()
    config = {
        "model": str(tiny.make_model(folder / "model")),
        "adapter": {"rank": 8},
        "data": {
            "train": str(tiny.write_rows(folder / "rows.jsonl", sound_rows(72, 1))),
            "eval": 0.25,
            "system": SYSTEM,
        },
        "train": {"max_steps": 70, "learning_rate": 0.005, "precision": "fp32", "device": "cpu"},
        "output": str(folder / "run"),
    }
    tunecli.train(config, quiet=True)
    return folder / "run"


@pytest.fixture
def sounds(tmp_path_factory):
    """The folder of a run that has learnt SOUNDS. It is shared between tests, so not to be changed."""
    return _train_sounds(tmp_path_factory.getbasetemp() / "sounds")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in `tmp_path`, and returns the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tunecli", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run

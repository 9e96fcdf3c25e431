import functools
import gc
import itertools
import os
import sys

import pytest
from hypothesis import settings

if "real_model" not in sys.argv:  # read when huggingface_hub is imported
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads, and test processes run side by side

gc.set_threshold(100_000)  # the default would walk the libraries' objects again and again

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import tunecli  # noqa: E402
from tests import families, tiny, tiny_tasks  # noqa: E402

ROWS = {"sft": tiny.answer_rows, "kto": tiny.feedback_rows, "classify": tiny.label_rows, "embed": tiny.anchor_rows}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="Fail, rather than skip, when a tool is missing.")
    parser.addoption("--update-docs", action="store_true", help="Rewrite the table in docs/models.md.")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report what is frozen as leaked


def pytest_runtest_setup(item):
    for tool, is_present in (marker.args for marker in item.iter_markers("needs")):
        if not is_present:
            (pytest.fail if item.config.getoption("require_tools") else pytest.skip)(f"needs {tool}")


@pytest.fixture(autouse=True)
def _quick_collections():
    """tunecli collects garbage whenever it drops a model, and that is not to walk all that earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["TUNECLI_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model, shared between tests, so not to be changed."""
    return functools.cache(lambda name: tiny_tasks.make_any(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def family_of(tmp_path_factory):
    """The same for a checkpoint of tests/families.py."""
    return functools.cache(lambda name: families.make(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def model(model_of):
    return model_of("llama")


@pytest.fixture
def make_config(tmp_path, model):
    """A config mapping for a short run on the CPU in fp32. `train__seed=1` sets train.seed."""
    numbers = itertools.count()

    def make(rows=None, method="sft", **keys):
        number = next(numbers)
        rows = rows or ROWS.get(method, tiny.pair_rows)(8)
        config = {
            "model": {"name": str(keys.pop("model", model))},
            "method": {"name": method},
            "adapter": {},
            "data": {"train": str(tiny.write_rows(tmp_path / f"rows-{number}.jsonl", rows))},
            "train": {"batch_size": 4, "precision": "fp32", "device": "cpu"},
            "output": str(tmp_path / f"run-{number}"),
        }
        for key, value in keys.items():
            section, _, name = key.partition("__")
            (config[section] if name else config)[name or section] = value
        return config

    return make


@pytest.fixture
def train(make_config):
    """Trains with `make_config`'s arguments, and returns run.json; its "output" is the run folder."""

    def run(*arguments, listeners=(), **keys):
        return tunecli.train(make_config(*arguments, **keys), listeners, quiet=True)

    return run

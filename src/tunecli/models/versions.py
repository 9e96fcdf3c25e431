"""The versions of the libraries that run a model."""

import platform
from functools import cache
from importlib.metadata import distributions
from itertools import islice

import torch

_LIBRARIES = ("tunecli", "torch", "transformers", "peft", "bitsandbytes", "accelerate", "tokenizers", "datasets")


@cache
def versions() -> dict[str, str]:
    libraries = {name: found.version for name in _LIBRARIES for found in islice(distributions(name=name), 1)}
    libraries["torch"] = str(torch.__version__)  # with its build, which the metadata of a wheel from PyPI leaves out
    return {"python": platform.python_version(), **libraries}

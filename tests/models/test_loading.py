"""Loading a model's weights."""

import gc
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tunecli.config.schema import ModelSettings
from tunecli.models.weights import load_weights
from tunecli.tasks.loading import open_model


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_lets_go_of_its_unquantised_file(model, tmp_path, bits):
    folder = str(shutil.copytree(model, tmp_path / "model"))
    loaded = load_weights(open_model(ModelSettings(name=folder)), torch.float32, torch.device("cpu"), bits)
    gc.collect()
    assert folder not in Path("/proc/self/maps").read_text()
    assert loaded.get_output_embeddings().weight.isfinite().all()

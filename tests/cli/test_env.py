import json

import torch
from typer.testing import CliRunner

from tests import tiny
from tunecli.cli import app


def test_it_reports_this_machine_and_the_probes_result():
    result = json.loads(CliRunner().invoke(app, ["env", "--json"]).stdout)
    cpu = result["devices"][-1]
    assert (cpu["device"], cpu["fast_paths"]) == ("cpu", ["chunked head", "packing", "fused layers"])
    assert cpu["native_kernels"] == tiny.HAS_KERNELS
    assert 0 < cpu["free_bytes"] <= cpu["memory_bytes"]
    assert result["versions"]["torch"] == torch.__version__
    assert f"auto takes {cpu['precision']}" in CliRunner().invoke(app, ["env"]).stdout

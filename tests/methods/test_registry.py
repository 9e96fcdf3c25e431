import re
import sys
from pathlib import Path

import pytest
import yaml

import tunecli
from tests import tiny

PLUG_IN = """
from pydantic import Field
from tunecli.methods import Method, per_token

class Scaled(Method):
    factor: float = Field(1.0, alias="lambda")

    def measure(self, example, scores):
        return {"loss": per_token(-self.factor * scores[0].total), "plain_nll": per_token(-scores[0].total)}

class Unfinished(Method):
    pass

class Stranger:
    pass
"""
ENTRY_POINTS = """
[tunecli.methods]
scaled = outside_methods:Scaled
unfinished = outside_methods:Unfinished
stranger = outside_methods:Stranger
absent = outside_methods:Absent
slic = documented:SLiC
"""


@pytest.fixture(autouse=True)
def installed_plug_in(tmp_path, monkeypatch):
    information = tmp_path / "site" / "outside_methods-1.0.dist-info"
    information.mkdir(parents=True)
    (information / "METADATA").write_text("Metadata-Version: 2.1\nName: outside-methods\nVersion: 1.0\n")
    (information / "entry_points.txt").write_text(ENTRY_POINTS)
    (information.parent / "outside_methods.py").write_text(PLUG_IN)
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text(encoding="utf-8")
    (information.parent / "documented.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(information.parent)
    yield
    sys.modules.pop("outside_methods", None)


def test_a_plug_in_trains_and_evaluates_with_its_own_option(train):
    rows = tiny.answer_rows(8)
    run = Path(train(rows, "scaled", method__lambda=3, data__eval=0.25)["output"])
    ours, theirs = (
        tiny.read_rows(Path(folder) / "metrics.jsonl")[1] for folder in (train(rows, data__eval=0.25)["output"], run)
    )
    assert theirs["plain_nll"] == pytest.approx(ours["loss"])
    assert theirs["loss"] == pytest.approx(3 * ours["loss"])
    assert theirs["grad_norm"] == pytest.approx(3 * ours["grad_norm"], rel=1e-4)
    assert yaml.safe_load((run / "config.yaml").read_text())["method"] == {"name": "scaled", "lambda": 3}
    metrics = tunecli.evaluate(run, quiet=True)["metrics"]
    assert metrics["loss"]["tuned"] == pytest.approx(3 * metrics["plain_nll"]["tuned"])


def test_the_plug_in_of_the_docs(train, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows := tiny.pair_rows(8))
    run = train(rows, "slic", method__margin=2, data__eval=data, train__learning_rate=0.003, train__epochs=4)
    metrics = tunecli.evaluate(run["output"], quiet=True)["metrics"]
    assert metrics["loss"]["tuned"] < metrics["loss"]["base"]
    assert metrics["preference_accuracy"]["tuned"] > metrics["preference_accuracy"]["base"]


@pytest.mark.parametrize(
    ("method", "options", "advice"),
    [
        ("scaled", {"method__lamda": 2}, "Did you mean 'lambda'"),
        ("scald", {}, "Did you mean 'scaled'"),
        ("unfinished", {}, "must define measure"),
        ("stranger", {}, "must subclass"),
        ("absent", {}, "doesn't load"),
    ],
)
def test_mistakes_around_a_plug_in(train, method, options, advice):
    with pytest.raises(tunecli.UserError, match=advice):
        train(method=method, **options)

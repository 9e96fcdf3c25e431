"""What ships beside the code: configs, samples and docs."""

import itertools
import pickle
import re
import runpy
from pathlib import Path
from typing import get_args

import pytest

import tunecli
from tests import tiny
from tunecli import methods
from tunecli.config import load_config
from tunecli.config.schema import AdapterSettings
from tunecli.starter.writing import write_starter

ROOT = Path(__file__).parent.parent
CONFIGS = sorted((ROOT / "configs").rglob("*.yaml"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = ROOT / "src" / "tunecli" / "samples"
METHODS = ("sft", "dpo", "orpo")


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_config_loads_from_anywhere_and_its_rows_suit_its_method(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(path)
    kind = methods.create_method(config).rows
    if path.parent.name != "recipes":  # which are given their data
        row = tiny.read_rows(config.data.train[0])[0]
        assert ("chosen" in row) == (kind == "pairs")


def test_there_is_an_example_for_each_method_and_adapter():
    for method, adapter in itertools.product(METHODS, get_args(AdapterSettings.model_fields["type"].annotation)):
        if adapter == "head":
            continue
        config = load_config(ROOT / "configs" / f"{method}-{adapter}.yaml")
        assert (config.method.name, config.adapter.type) == (method, adapter)


@pytest.mark.parametrize("method", [name for name in methods.BUILT_IN if name != "classify-image"])
def test_the_starter_config_trains_without_a_warning(method, model, model_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_starter(Path("project/tune.yaml"), str(model), method)
    teacher = [f"method.teacher={model_of('qwen3')}"] if method == "distill" else []
    run = tunecli.train("project/tune.yaml", overrides=["train.max_steps=1", *teacher], quiet=True)
    assert (run["status"], run["steps"]) == ("finished", 1)
    if method == "grpo":  # a random model earns no reward, and never stops
        assert (len(run["warnings"]), run["eval_after"]["cut_off"]) == (2, 1)
    else:
        assert run["warnings"] == []
        assert run["eval_after"]["loss"] > 0


def test_init_replaces_neither_a_config_nor_the_users_data(tmp_path):
    for name in ("tune.yaml", "tickets.jsonl"):
        mine = tmp_path / name
        mine.write_text("mine")
        with pytest.raises(tunecli.UserError, match=f"{name} already exists"):
            write_starter(tmp_path / "tune.yaml", "model", "sft")
        assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
        mine.unlink()


def test_the_samples_are_distinct_and_agree_with_each_other():
    rows = tiny.read_rows(SAMPLES / "tickets.jsonl")
    tickets = {row["prompt"]: row["completion"] for row in rows}
    assert len(tickets) == len(rows)
    for pair in tiny.read_rows(SAMPLES / "ticket-pairs.jsonl"):
        assert tickets[pair["prompt"]] == pair["chosen"] != pair["rejected"]


def test_the_config_reference_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "config-reference"))["render"]()
    committed = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    assert committed == page, "Run scripts/in-venv scripts/config-reference."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_public_functions_can_be_sent_to_other_processes():
    for name in tunecli.__all__:
        assert pickle.loads(pickle.dumps(getattr(tunecli, name))) is getattr(tunecli, name)

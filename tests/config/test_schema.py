import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tunecli import UserError, methods
from tunecli.callbacks import create_callbacks
from tunecli.commands.schema import config_schema
from tunecli.config import load_config
from tunecli.starter.writing import write_starter

CONFIGS = sorted((Path(__file__).parents[2] / "configs").rglob("*.yaml"))


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(config_schema()))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def values_of(text):
    return {"model": "a/b", "data": "rows.jsonl"} | yaml.safe_load(text)


def load(values):
    config = load_config(values)
    create_callbacks(config)
    methods.create_method(config)
    return config


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_the_shipped_configs_are_valid(validator, path):
    validator.validate(yaml.safe_load(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("method", [name for name in methods.BUILT_IN if name != "classify-image"])
def test_a_starter_is_valid_as_written_and_with_every_default(validator, method, tmp_path):
    write_starter(path := tmp_path / "tune.yaml", "a/b", method)
    validator.validate(yaml.safe_load(path.read_text(encoding="utf-8")))
    config = load_config(path)
    every = methods.method_settings(config, methods.create_method(config)).model_dump(mode="json")
    validator.validate(config.to_dict() | {"method": every})


@pytest.mark.parametrize(
    "text",
    [
        "adapter: qlora",
        "method: dpo",
        "train:",
        "train: {learning_rate: 1e-4, epochs: 0.5, loss_scale: off, optimizer: sgd}",
        "train: {optimizer: {betas: [0.9, 0.95], eps: 1e-6}}",
        "adapter: {targets: 'q_proj,v_proj', full_modules: norm, from: runs/a}",
        "data: [a.csv, {name: o/n, split: test}]",
        "data: {train: {name: o/n, config: c}, eval: no}",
        "data: {train: a.csv, eval: 0.1}",
        "method: {name: dpo, beta: 5e-2, loss: ipo}",
        "method: {name: grpo, rewards: length}",
        "method: {name: grpo, rewards: ['mine:f', {name: regex, pattern: a, weight: 2}, {model: runs/rm}]}",
        "method: {name: grpo, rewards: [{name: 'mine:f', anything: 1}]}",
        "callbacks: early-stopping",
        "callbacks: [{name: early-stopping, patience: 2}]",
    ],
)
def test_what_loads_is_valid(validator, text):
    load(values_of(text))
    validator.validate(values_of(text))


@pytest.mark.parametrize(
    "text",
    [
        "adaptor: lora",
        "adapter: qlorra",
        "adapter: {rnak: 4}",
        "model: {name: a, revison: b}",
        "data: {train: a, limt: 4}",
        "data: {eval: a}",
        "train: {lerning_rate: 1e-4}",
        "train: {learning_rate: fast}",
        "train: {epochs: 0}",
        "train: {optimizer: {momentum: 0.9}}",
        "method: dop",
        "method: {beta: 0.1}",
        "method: {name: dpo, betta: 0.1}",
        "method: {name: dpo, gamma: 0.1}",
        "method: {name: distill}",
        "method: {name: grpo, rewards: [exact_mach]}",
        "method: {name: grpo, rewards: [{name: length, wieght: 2}]}",
        "method: {name: grpo, rewards: [{model: a, wieght: 2}]}",
        "callbacks: [{name: early-stopping, patients: 2}]",
    ],
)
def test_what_is_refused_is_invalid(validator, text):
    with pytest.raises(UserError):
        load(values_of(text))
    assert not validator.is_valid(values_of(text))


def test_keys_carry_their_meaning_for_an_editor(validator):
    definitions = validator.schema["$defs"]
    assert definitions["TrainSettings"]["properties"]["batch_size"]["description"] == "Examples per optimizer step."
    assert "reference" in definitions["DPO"]["properties"]["beta"]["description"]

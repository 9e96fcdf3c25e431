import contextlib
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tunecli
from tunecli import UserError
from tunecli.config import load_config

HEAD = "model: some/model\ndata: rows.jsonl\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="tune.yaml", encoding="utf-8"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode(encoding))
        return name

    return write


def refusal(*arguments, overrides=()):
    with pytest.raises(UserError) as caught:
        tunecli.train(*arguments, overrides=overrides)
    assert not Path("runs").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("train:\n  epochs: 2\n  lerning_rate: 0.1", 5, "Did you mean 'learning_rate'?"),
        ("adaptor: lora", 3, "Did you mean 'adapter'?"),
        ("adapter: qlorra", 3, "Did you mean 'qlora'?"),
        ("train:\n  schedule: cosin", 4, "Did you mean 'cosine'?"),
        ("train:\n  batch_size: 0", 4, "greater than 0"),
        ("train:\n  learning_rate: nan", 4, "train.learning_rate can't be 'nan'"),
        ("train: 3", 3, "'train' is a section"),
        ("train:\n\tepochs: 3", 4, "not valid YAML"),
        ("adapter:\n  bits: 8", 3, "'bits' has no effect with type lora"),
        # Misplaced
        ("epochs: 3", 3, "train.epochs"),
        ("optimizer: sgd", 3, "train.optimizer"),
        ("train:\n  rank: 4", 4, "adapter.rank"),
        ("train:\n  momentum: 0.9", 4, "train.optimizer.momentum"),
        ("train:\n  output: here", 4, "output, at the top level"),
        ("train.epochs: 3", 3, "'epochs' indented under 'train:'"),
        ("adapter:\n  name: qlora", 4, "that is adapter.type"),
        ("method:\n  type: dpo", 4, "that is method.name"),
        # Repeated
        ("train:\n  epochs: 1\n  epochs: 2", 5, "repeated (first at tune.yaml, line 4)"),
        ("model: other", 3, "repeated (first at tune.yaml, line 1)"),
        # From other tools
        ("lora_r: 8", 3, "adapter.rank"),
        ("lora:\n  r: 8", 3, "that is adapter."),
        ("load_in_4bit: true", 3, "adapter.type: qlora"),
        ("train:\n  num_train_epochs: 2", 4, "train.epochs"),
        ("train:\n  gradient_accumulation_steps: 2", 4, "train.batch_size"),
        ("wandb_name: first", 3, "that is output"),
        ("wandb_project: mine", 3, "callbacks: {name: wandb"),
        ("lora_rnak: 8", 3, "Did you mean adapter.rank?"),
        ("train:\n  batchsize: 2", 4, "Did you mean 'batch_size'?"),
        ("train:\n  batch: 2", 4, "Did you mean 'batch_size'?"),
        # The options of a method, an optimizer or a callback
        ("method: dop", 3, "Did you mean 'dpo'?"),
        ("method:\n  name: dpo\n  betta: 0.2", 5, "Did you mean 'beta'?"),
        ("method:\n  name: dpo\n  beta: -1", 5, "greater than 0"),
        ("method:\n  name: sft\n  beta: 0.2", 5, "unknown key 'method.beta'"),
        ("train:\n  optimizer: adamww", 4, "Did you mean 'adamw'?"),
        ("train:\n  optimizer:\n    name: sgd\n    momentun: 0.9", 6, "Did you mean 'momentum'?"),
        ("train:\n  optimizer:\n    momentum: 0.9", 5, "Choose from: betas"),
        ("train:\n  optimizer: {name: sgd, nesterov: true}", 4, "needs a momentum"),
        ("callbacks:\n  - early-stoping", 4, "Did you mean 'early-stopping'?"),
        ("callbacks:\n  - name: early-stopping\n    patients: 2", 5, "Did you mean 'patience'?"),
    ],
)
def test_a_mistake_gets_its_line_and_the_way_on(write, text, line, advice):
    message = refusal(write(HEAD + text))
    assert message.startswith(f"tune.yaml, line {line}: ")
    assert advice in message


def test_every_mistake_is_listed_but_a_misspelt_key_is_not_also_missing(write):
    lines = refusal(write("modle: a\ndata: b\ntrain:\n  epoch: 2")).splitlines()
    assert sorted(re.search(r"line (\d)", line)[1] for line in lines) == ["1", "4"]


@pytest.mark.parametrize(
    ("text", "advice"), [("", "needs at least"), ("- a", "needs at least"), ("model: a", "'data'")]
)
def test_an_incomplete_config_is_refused(write, text, advice):
    assert advice in refusal(write(text))


def test_shorthands_equal_the_long_form(write):
    short = load_config(write(HEAD + "method: dpo\nadapter: qlora\ntrain:\n  optimizer: sgd"))
    long = {
        "model": {"name": "some/model"},
        "data": {"train": ["rows.jsonl"]},
        "method": {"name": "dpo"},
        "adapter": {"type": "qlora"},
        "train": {"optimizer": {"name": "sgd"}},
        "output": "runs/tune",
    }
    assert short.to_dict() == load_config(long).to_dict()


def test_the_schema_decides_the_type_of_a_bare_value(write):
    text = "model: {name: a, revision: 007}\ndata: {train: b, system: no}\ntrain: {learning_rate: 1e-4, shuffle: no}"
    config = load_config(write(text))
    assert (config.train.learning_rate, config.train.shuffle) == (0.0001, False)
    assert (config.model.revision, config.data.system) == ("007", "no")
    again = load_config(write(yaml.safe_dump(config.to_dict())))
    assert again.to_dict() == config.to_dict()


@pytest.mark.parametrize(
    ("override", "section", "expected"),
    [
        ("train.epochs=3", "train", {"epochs": 3}),
        ("train.learning_rate=1e-4", "train", {"learning_rate": 0.0001}),
        ("train.max_steps=null", "train", {"max_steps": None}),
        ("train.optimizer=adam", "train", {"optimizer": {"name": "adam"}}),
        ("train.optimizer.momentum=0.9", "train", {"optimizer": {"name": "sgd", "momentum": 0.9}}),
        ("adapter=qlora", "adapter", {"type": "qlora", "rank": 4}),
        ("adapter.targets=[q_proj, v_proj]", "adapter", {"targets": ["q_proj", "v_proj"]}),
        ("adapter.targets=q_proj,v_proj", "adapter", {"targets": ["q_proj", "v_proj"]}),
        ("data.eval=0.1", "data", {"eval": 0.1, "train": ["rows.jsonl"]}),
        ("data.eval=none", "data", {"eval": "none"}),
        ("data.eval=test.jsonl", "data", {"eval": ["test.jsonl"]}),
        ("data=[a.jsonl, b.jsonl]", "data", {"train": ["a.jsonl", "b.jsonl"]}),
        ("data.columns.prompt=question", "data", {"columns": {"prompt": "question"}}),
        ("data.system=Rule: a=b # always", "data", {"system": "Rule: a=b # always"}),
        ("callbacks=", None, {"callbacks": []}),
        ("output=", None, {"output": "runs/tune"}),
    ],
)
def test_overrides(write, override, section, expected):
    text = HEAD + "adapter: {rank: 4}\ntrain: {optimizer: sgd, max_steps: 5}\ncallbacks: early-stopping\noutput: here"
    values = load_config(write(text), [override]).to_dict()
    assert {key: (values[section] if section else values)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("optimizer=sgd", "train.optimizer"),
        ("lr=0.1", "train.learning_rate"),
        ("train.epoch=2", "Did you mean 'epochs'?"),
        ("trian.epochs=2", "Did you mean 'train'?"),
        ("train.epochs", "Write KEY=VALUE"),
        ("data.eval=1.5", "less than 1"),
        ("adapter.targets=[q_proj", "not valid YAML"),
    ],
)
def test_a_wrong_override_is_quoted(write, override, advice):
    message = refusal(write(HEAD), overrides=[override])
    assert override in message
    assert advice in message


def test_inputs_are_sought_in_the_working_directory_and_then_beside_the_config(write, tmp_path):
    for name in ("both.jsonl", "sub/both.jsonl", "sub/beside.jsonl"):
        write("", name)
    config = load_config(write("model: a/b\ndata: {train: both.jsonl, eval: beside.jsonl}", "sub/job.yaml"))
    assert config.data.train == [str(tmp_path / "both.jsonl")]
    assert config.data.eval == [str(tmp_path / "sub/beside.jsonl")]
    assert (config.model.name, config.output) == ("a/b", "runs/job")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_configs_written_on_windows(write, encoding):
    text = "model: a\r\ndata:\r\n  train: b\r\n  system: Grüß dich\r\n"
    assert load_config(write(text, encoding=encoding)).data.system == "Grüß dich"
    assert "line 5" in refusal(write(text + "  limt: 3\r\n", encoding=encoding))


PLAIN = "model: a\ndata:\n  train: b\n  system: Hi 😀\n"


@pytest.mark.parametrize(
    "text",
    [
        f"```yaml\n{PLAIN}```\n",
        f"---\n{PLAIN}---\n",
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
        json.dumps(yaml.safe_load(PLAIN), indent="\t"),
        "model: a\ndata:\n  <<: [{train: b}, {train: c, system: Hi 😀}]",
    ],
)
def test_configs_as_they_are_pasted(write, text):
    assert load_config(write(text)).to_dict() == load_config(write(PLAIN)).to_dict()


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (LAUGHS, "aliases"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]", "10,000,000 characters"),
        ("a: &a [*a]", "aliases"),
        ("a: &a {<<: *a}", "aliases"),
        ("a: " + "[" * 600, "32 levels"),
        ("# " + "x" * 1_000_000, "1,000,000 bytes"),
        ("output: !ENV HOME", "line 3: the YAML tag !ENV"),
        ('output: "C:\\Users\\me"', "forward slashes"),
        ("output: a\x1bb", "line 3: a config can't hold '\\x1b'"),
        ("---\nmodel: b", "line 4: a second config"),
    ],
    ids=range(10),
)
def test_limits_and_strange_yaml(write, text, advice):
    assert advice in refusal(write(HEAD + text))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.binary() | st.text('ab:-[]{}&*!|>"\\U0 \n\t~@<').map(lambda text: f"model: a\ndata: {text}".encode()))
def test_any_bytes_give_a_config_or_a_refusal(tmp_path, content):
    (tmp_path / "any.yaml").write_bytes(content)
    with contextlib.suppress(UserError):
        assert load_config(tmp_path / "any.yaml").data.train


def test_globs_parts_and_backslashes_are_found_beside_the_config(write, tmp_path):
    write("", "job [2]/a.xlsx")
    write("", "job [2]/rows/b.csv")
    config = load_config(write("model: a/b\ndata: [a.xlsx@March, rows\\b.csv, rows/*.csv, o/n:c@s]", "job [2]/j.yaml"))
    assert config.data.train == [
        f"{tmp_path}/job [2]/a.xlsx@March",
        f"{tmp_path}/job [2]/rows/b.csv",
        f"{tmp_path}/job [[]2]/rows/*.csv",
        "o/n:c@s",
    ]


@pytest.mark.parametrize(
    "system",
    ["Attention\xa0: " * 30 + "fin", "Un.\nNote\xa0: deux\xa0!", "Un.\n\xa0\xa0Deux.", "Un.\n-\xa0deux", "\xa0Un."],
)
def test_no_break_spaces_inside_a_value_stay(write, system):
    values = {"model": "a", "data": {"train": "b", "system": system}}
    block = "model: a\ndata:\n  system: |-\n" + "".join(f"    {line}\n" for line in system.split("\n")) + "  train: b"
    for text in (yaml.safe_dump(values, allow_unicode=True), block):
        assert load_config(write(text)).data.system == system


def test_a_config_indented_with_no_break_spaces_keeps_those_in_its_text(write):
    text = "model: a\ndata:\n__train:_b\n__system: |-\n____Note_: un_!".replace("_", "\xa0")
    assert load_config(write(text)).data.system == "Note\xa0: un\xa0!"


@pytest.mark.parametrize(
    ("override", "limit"),
    [
        ("adapter.rank=10000000", "16,384"),
        ("adapter.ranks={q_proj: 10000000}", "16,384"),
        ("train.epochs=1e308", "1,000,000,000"),
        *(
            (override, "1,000,000,000,000")
            for override in (
                "adapter.alpha=1e308",
                "adapter.lora_plus=1e308",
                f"train.max_steps={10**400}",
                f"train.batch_size={10**400}",
                "train.learning_rate=1e308",
                "train.weight_decay=1e308",
                "train.warmup=1e308",
                "train.optimizer={name: rprop, step_sizes: [1, 1e308]}",
            )
        ),
    ],
    ids=lambda text: text[:25],
)
def test_a_number_past_its_limit_is_refused(write, override, limit):
    with pytest.raises(UserError, match=f"the limit of {limit}[. ]"):
        load_config(write(HEAD), [override])


@pytest.mark.parametrize(
    "text", ["comet_name: a", "hub_model_id: a", "logging_steps: 1", "train: {eval_batch_size: 1}", "min_length: 1"]
)
def test_a_shared_word_is_no_reason_for_a_hint(write, text):
    message = refusal(write(HEAD + text))
    assert "Choose from: " in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    ("text", "tool"),
    [
        ("base_model: a\nadapter: lora\nseed: 1\nseed: 2", "Axolotl"),
        ("model_name_or_path: a\nstage: sft", "LLaMA-Factory"),
        ("model_name_or_path: a\ndataset_name: b", "TRL"),
    ],
)
def test_another_tools_config_gets_the_command_that_translates_it(write, text, tool):
    message = refusal(write(text, "their job.yaml"))
    assert f"a config of {tool}. `tunecli init --from 'their job.yaml'`" in message
    assert "\n" not in message

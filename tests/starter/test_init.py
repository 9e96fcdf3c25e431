import csv
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import tunecli
from tests import tiny
from tests.cli.test_commands import command, contents, python  # noqa: F401
from tunecli.commands.check import check
from tunecli.config import load_config
from tunecli.starter.writing import Setting, Starter, write_config

# ruff: noqa: F811 (the fixture `command` is imported)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def init(command, model):
    """Runs `init` on rows or a file, and returns the config's values and the messages."""

    def run(data, *options, model=model, output="tune.yaml"):
        data = tiny.write_rows("rows.jsonl", data) if isinstance(data, list) else data
        status, _, err = command("init", data, "--model", model, "--output", output, *options)
        assert status == 0, err
        return yaml.safe_load(Path(output).read_text(encoding="utf-8")), err

    return run


def trains(config="tune.yaml"):
    return tunecli.train(config, overrides=["train.max_steps=1", "data.eval=none"], quiet=True)["steps"] == 1


def test_a_table_of_texts_and_labels_gets_a_guess_that_trains(init):
    with Path("table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *((f"why is the cat {n}", f"c{n % 3}") for n in range(30))])
    config, err = init("table.csv")
    assert config["data"]["columns"] == {"prompt": "text", "completion": "category"}
    assert "guess" in err
    assert trains()


@pytest.mark.parametrize(
    ("row", "method", "options"),
    [
        ({"text": "why is the cat", "category": "pets"}, "grpo", {"rewards": ["exact_match"]}),
        ({"prompt": "why is the cat", "tests": "assert it"}, "grpo", {"rewards": ["length"]}),
        ({"prompt": "why is the cat", "completion": "so"}, "distill", {"on_policy": 0}),
        ({"prompt": "why is the cat"}, "distill", {"on_policy": 1}),
    ],
)
def test_a_sampling_method_uses_the_rows_answers_if_they_have_any(init, row, method, options):
    rows = [{key: f"{value} {'abcdefghi'[number]}" for key, value in row.items()} for number in range(9)]
    config, _ = init(rows, "--method", method)
    assert {key: config["method"][key] for key in options} == options
    assert check("tune.yaml", quiet=True)["kept"] == 9


def test_a_guess_is_a_warning_until_its_line_is_deleted(init):
    Path("table.tsv").write_text("".join(f"why is the cat {n}?\tc{n % 3}\n" for n in range(9)))
    config, _ = init("table.tsv")
    assert config["data"]["columns"] == {"prompt": "column 1", "completion": "column 2"}
    result, run = (
        check("tune.yaml", quiet=True),
        tunecli.train("tune.yaml", overrides=["train.max_steps=1"], quiet=True),
    )
    assert result["kept"] == 9
    for warnings in (result["warnings"], run["warnings"]):
        assert ["guess" in warning for warning in warnings] == [True, True]  # the header, and the roles
    lines = Path("tune.yaml").read_text().splitlines(keepends=True)
    Path("tune.yaml").write_text("".join(line for line in lines if "columns_guessed" not in line))
    assert check("tune.yaml", overrides=["data.header=false"], quiet=True)["warnings"] == []


ASK, YES, NO = ({"role": role, "content": text} for role, text in (("user", "why"), ("bot", "yes"), ("bot", "no")))


@pytest.mark.parametrize(
    ("row", "method"),
    [
        ({"chosen_messages": [ASK, YES], "rejected_messages": [ASK, NO]}, "dpo"),
        ({"messages": [ASK, YES], "rejected_response": "no"}, "dpo"),
        ({"messages": [ASK, YES], "rejected": False}, "sft"),
    ],
)
def test_pairs_under_other_names_mean_dpo(init, row, method):
    init([row])
    assert load_config("tune.yaml").method.name == method
    trained = [sequence["trained"] for sequence in check("tune.yaml", quiet=True)["examples"][0]["sequences"]]
    assert trained == [["yes<|im_end|>"], ["no<|im_end|>"]][: 2 if method == "dpo" else 1]


@pytest.mark.skipif("TUNECLI_TEST_DATA" not in os.environ, reason="needs TUNECLI_TEST_DATA")
def test_banking77(init):
    config, _ = init(Path(os.environ["TUNECLI_TEST_DATA"], "data", "banking77", "train.csv"))
    assert config["data"]["columns"] == {"prompt": "text", "completion": "category"}
    assert (config["train"]["epochs"], check("tune.yaml", quiet=True)["kept"]) == (1, 10_003)


@pytest.mark.parametrize(
    ("options", "method"), [((), "dpo"), (("--method", "orpo"), "orpo"), (("--method", "sft"), "sft")]
)
def test_pairs_mean_dpo_unless_a_method_is_given(init, options, method):
    init(tiny.pair_rows(4), *options)
    config = load_config("tune.yaml")
    assert (config.method.name, config.train.learning_rate) == (method, "auto" if method == "sft" else 5e-4)
    assert trains()


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "why", "input": "a cat", "output": "yes", "system": "how", "history": [["a", "the"]]},
        {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "yes"}], "system": "how"},
        {"messages": [{"role": "user", "content": "why"}, {"role": "assistant", "content": "yes"}], "id": 1},
        {"Question": "why", "Answer": "yes"},
        {"text": "a cat sees a dog"},
    ],
    ids=lambda row: next(iter(row)),
)
def test_the_columns_as_spelled_out_train_what_recognition_would(init, row):
    config, err = init([row])
    assert set(config["data"].pop("columns").values()) == set(row) - {"id"}
    assert ("not used: id" in err) == ("id" in row)
    assert check("tune.yaml", quiet=True)["examples"] == check(config, quiet=True)["examples"]


def test_files_of_different_shapes_are_each_left_to_recognition(init):
    Path("data").mkdir()
    tiny.write_rows("data/a.jsonl", tiny.answer_rows(2))
    tiny.write_rows("data/b.jsonl", [{"question": "why", "answer": "yes"}])
    config, _ = init("data/*.jsonl")
    assert "columns" not in config["data"]
    assert check("tune.yaml", quiet=True)["kept"] == 3


@pytest.mark.parametrize("output", ["tune.yaml", "deep/er/tune.yaml", "../beside.yaml"])
def test_the_config_finds_its_data_and_model_from_anywhere(init, model, tmp_path, monkeypatch, output):
    for name in ("here", "elsewhere"):
        Path(name).mkdir()
    monkeypatch.chdir("here")
    Path("base").symlink_to(model)
    init(tiny.answer_rows(4), model="base", output=output)
    for start in (tmp_path / "here", tmp_path / "elsewhere"):
        monkeypatch.chdir(start)
        config = load_config(tmp_path / "here" / output)
        assert Path(config.data.train[0]).samefile(tmp_path / "here" / "rows.jsonl")
        assert Path(config.model.name).samefile(model)


@given(st.text(min_size=1) | st.sampled_from(["null", "no", "007", "a: b", "a,b", "#", "-", "~", "a\u2028b"]))
def test_any_column_name_survives_the_config(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("config") / "tune.yaml"
    data = {"train": Setting("rows.jsonl", name), "columns": Setting({"prompt": name}, name)}
    write_config(path, Starter("model", "sft", data))
    assert load_config(path).data.columns == {"prompt": name}


def test_a_stray_bad_row_is_skipped_aloud(init):
    config, err = init([*tiny.answer_rows(9), {"prompt": "why", "completion": None}])
    assert config["data"]["bad_rows"] == "skip"
    assert "line 10" in err
    assert check("tune.yaml", quiet=True)["kept"] == 9


@pytest.mark.parametrize("column", ["prompt", "completion"])
def test_long_rows_raise_the_length_as_far_as_the_model_goes(init, tmp_path, column):
    rows = [{"prompt": "why", "completion": "yes"} | {column: "a" + " cat" * 3000}]
    config, _ = init(rows, model=tiny.make_model(tmp_path / "long", max_position_embeddings=32_768))
    assert config["data"]["max_length"] == 4096
    assert check("tune.yaml", quiet=True)["warnings"] == []


def test_the_free_memory_decides_the_adapter_and_then_the_length(init, tmp_path, monkeypatch):
    from transformers import LlamaConfig

    # 0.8 billion weights, of which only the config exists.
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16, "num_attention_heads": 16}
    LlamaConfig(vocab_size=400, max_position_embeddings=8192, **shape).save_pretrained("large")
    tiny.make_tokenizer().save_pretrained("large")
    monkeypatch.setattr("tunecli.starter.suggestions.fastest_precision", lambda _: "bf16")

    def choose(gibibytes):
        for module in ("starter.suggestions", "training.plan"):
            monkeypatch.setattr(f"tunecli.{module}.free_memory", lambda _: int(gibibytes * 2**30))
        config, err = init([{"prompt": "why", "completion": "a" + " cat" * 1900}], "--overwrite", model="large")
        if "Not even qlora" in err:
            return None
        check("tune.yaml", overrides=["train.precision=bf16"], quiet=True)  # refuses what doesn't fit
        return config["adapter"]["type"], config["data"]["max_length"] < 1900

    assert [choose(free) for free in (16, 2, 1.3, 0.5)] == [("lora", False), ("qlora", False), ("qlora", True), None]


def test_a_model_that_is_out_of_reach_still_gets_a_config(init):
    config, err = init(tiny.pair_rows(4), model="nobody/nothing")
    assert (config["model"], config["method"]) == ("nobody/nothing", {"name": "dpo", "sft_weight": 5})
    assert "without looking at lengths or memory" in err


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("absent.jsonl", "absent.jsonl"),
        ("empty.jsonl", "no rows"),
        ("faulty.jsonl", "line 2"),
        ("rows.jsonl --method dpo", "chosen"),
        ("rows.jsonl --method sfft", "Did you mean 'sft'?"),
        ("rows.jsonl --output mine.yaml", "--overwrite"),
        ("--output mine.yaml", "--overwrite"),
        ("rows.jsonl --output rows.jsonl --overwrite", "is the data"),
        ("--overwrite", "tickets.jsonl already exists"),
    ],
)
def test_a_refusal_writes_nothing(command, model, arguments, sentence):
    tiny.write_rows("rows.jsonl", tiny.answer_rows(4))
    tiny.write_rows("faulty.jsonl", [*tiny.answer_rows(1), {"prompt": "why", "completion": None}])
    for name in ("empty.jsonl", "mine.yaml", "tickets.jsonl"):
        Path(name).touch()
    before = contents()
    status, _, err = command("init", *arguments.split(), "--model", model)
    assert (status, contents()) == (2, before)
    assert sentence in err


def test_without_data_it_imports_no_torch_and_can_overwrite():
    Path("tune.yaml").write_text("old")
    done = python("-X", "importtime", "-m", "tunecli", "init", "--overwrite")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "yaml" in imported
    assert not imported & {"torch", "transformers"}
    assert load_config("tune.yaml").data.train == [str(Path("tickets.jsonl").absolute())]

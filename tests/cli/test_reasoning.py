"""Tiny models that learn a few answers in real templates, and are then asked for them."""

import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tunecli
from tests import taught, tiny
from tests.data.tokenize.test_templates_of_trl import TOOLS, Case, turn
from tests.data.tokenize.test_templates_properties import call, named

command = taught.command
PLACES = {"cat": ("small", "house"), "bird": ("green", "tree")}


def row(question, answer, reasoning=None, **more):
    more |= {"reasoning_content": reasoning} if reasoning else {}
    return {"messages": [turn("user", question), turn("assistant", answer, **more)]}


@pytest.fixture
def learn(train, tmp_path):
    def learn(path, rows, steps=60, **keys):
        model = tiny.make_model(tmp_path / "model", tokenizer=Case(path, special=True).tokenizer)
        return train(rows, model=model, adapter="full", train__max_steps=steps, train__learning_rate=0.004, **keys)[
            "output"
        ]

    return learn


@pytest.fixture
def judge(tmp_path):
    def judge(run, rows):
        data = tiny.write_rows(tmp_path / "asked.jsonl", rows)
        metrics = tunecli.evaluate(run, data=data, generate=True, max_new_tokens=60, quiet=True)["metrics"]
        return {name: metric["tuned"] for name, metric in metrics.items()}

    return judge


@named("qwen3_5_think", "qwen3_5_nothink", "gemma4_v10")
def test_reasoning_and_answer_come_back_as_they_were_trained(path, learn, judge, command):
    run = learn(path, [row(animal, place, why) for animal, (why, place) in PLACES.items()])
    rows = tunecli.predict(run, list(PLACES), quiet=True)
    assert [(each["reasoning"], each["answer"]) for each in rows] == list(PLACES.values())
    assert re.fullmatch(r"<think>\s*small\s*</think>\s*house", rows[0]["output"])
    assert command("chat", run, "--temperature", 0, stdin="cat\n")[1].strip() == rows[0]["output"]

    # Any program that renders the saved template asks as training did.
    tokenizer, messages = AutoTokenizer.from_pretrained(run), row("cat", "house", "small")["messages"]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    assert tokenizer.apply_chat_template(messages, tokenize=False).startswith(prompt)

    assert judge(run, [row("cat", "house", "big"), row("bird", "river", "green")])["exact_match"] == 0.5


@named("qwen3_5_think")
def test_a_label_comes_without_the_empty_reasoning_before_it(path, learn):
    run = learn(path, [row(animal, place) for animal, (_, place) in PLACES.items()] * 3)
    for only_labels in (False, True):
        rows = tunecli.predict(run, list(PLACES), only_labels=only_labels, quiet=True)
        assert [each["output"] for each in rows] == ["house", "tree"]
        assert "reasoning" not in rows[0]


@named("gemma4_v5")
def test_equal_answers_match_after_other_reasoning_and_fractions_count_whole(path, learn, judge):
    run = learn(path, [row("cat", "It is 11/100", "small"), row("bird", "It is 1/2", "green")])
    metrics = judge(run, [row("cat", "It is 51/100", "small"), row("bird", "It is 1/2", "big")])
    assert (metrics["exact_match"], metrics["final_number_match"]) == (0.5, 0.5)


@named("gptoss")
def test_calls_are_read_from_the_templates_own_markup(path, learn, judge):
    def calling(question, city):
        return row(question, "", tool_calls=[call("forecast", {"city": city})]) | {"tools": TOOLS}

    run = learn(path, [calling("cat", "Oslo")], steps=40)
    for references, score in ((["Oslo"], 1), (["Rome"], 0), (["Rome", "Oslo"], 1)):
        assert judge(run, [calling("cat", city) for city in references])["tool_call_match"] == score
    (result,) = tunecli.predict(run, data=Path(run).parent / "asked.jsonl", quiet=True)[:1]
    assert result["tool_calls"] == [{"name": "forecast", "arguments": {"city": "Oslo"}}]


@named("qwen3")
def test_template_variables_hold_for_answers_and_for_the_saved_template(path, learn):
    rows = [row(animal, place) for animal, (_, place) in PLACES.items()]
    run = learn(path, rows, model__chat_template_kwargs={"enable_thinking": False})
    assert [each["output"] for each in tunecli.predict(run, list(PLACES), quiet=True)] == ["house", "tree"]
    render, asked = AutoTokenizer.from_pretrained(run).apply_chat_template, rows[0]["messages"][:1]
    assert render(asked, add_generation_prompt=True, tokenize=False).endswith("assistant\n<think>\n\n</think>\n\n")
    assert render(asked, add_generation_prompt=True, tokenize=False, enable_thinking=True).endswith("assistant\n")

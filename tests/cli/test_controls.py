"""The options that steer generated answers."""

import functools
import json

import pytest

import tunecli
from tests import taught, tiny
from tunecli.tasks.generate.constraints import before_stop

command, sounds = taught.command, taught.sounds
SCHEMA = {
    "type": "object",
    "properties": {"team": {"enum": ["billing", "cards"]}, "urgent": {"type": "boolean"}},
    "required": ["team", "urgent"],
    "additionalProperties": False,
}


def chain(links, depth):
    """A schema whose definitions each refer to the next, from within nested objects."""

    def nested(inner):
        return functools.reduce(lambda each, _: {"properties": {"a": each}}, range(depth), inner)

    definitions = {str(link): nested({"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"type": "null"}}}


def outputs(run, texts="the 15 cat", **options):
    return [row["output"] for row in tunecli.predict(run, texts, quiet=True, **options)]


def test_samples_follow_the_seed_and_not_the_other_rows(sounds):
    options = {"temperature": 2.0, "max_new_tokens": 6, "samples": 4}
    rows = tunecli.predict(sounds, ["the 15 cat", "a dog"], seed=1, quiet=True, **options)
    assert [(row["input"], row["sample"]) for row in rows] == [
        (text, n) for text in ("the 15 cat", "a dog") for n in range(1, 5)
    ]
    first = [row["output"] for row in rows[:4]]
    assert len(set(first)) > 1 and outputs(sounds, seed=1, **options) == first != outputs(sounds, seed=2, **options)
    assert outputs(sounds, top_k=1, **options) == outputs(sounds, top_p=1e-6, **options) == ["red tree"] * 4


def test_a_stop_string_may_span_tokens_and_is_left_out(sounds, command):
    (row,) = tunecli.predict(sounds, "the 15 cat", stop=["never", "d tr"], quiet=True)
    assert (row["output"], row["stopped"]) == ("re", True)
    assert command("chat", sounds, "--temperature", 0, "--stop", "d tr", stdin="the 15 cat\n")[:2] == (0, "re\n")
    status, _, err = command("predict", sounds, "the 15 cat", "--stop", " tree")
    assert status == 0 and "tokens a second" in err


def test_answers_are_held_to_a_schema(sounds, command, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    status, out, _ = command(
        "predict", sounds, "cat", "--json-schema", "schema.json", "--temperature", 1, "--samples", 6, "--json"
    )
    assert status == 0
    for answer in (json.loads(row["output"]) for row in json.loads(out)):
        assert (
            list(answer) == ["team", "urgent"]
            and answer["team"] in ("billing", "cards")
            and answer["urgent"] in (True, False)
        )
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "cat", "completion": "7"}])
    result = tunecli.evaluate(sounds, data=data, generate=True, json_schema={"const": 7}, quiet=True)
    assert result["metrics"]["exact_match"]["tuned"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--top-p", 0.5], "Add --temperature"),
        (["--samples", 2], "Add --temperature"),
        (["--temperature", 1, "--top-p", 0], "--top-p can't be 0"),
        (["--seed", -1], "--seed can't be -1"),
        (["--stop", ""], "can't be empty"),
        (["--json-schema", "missing.json"], "missing.json is neither JSON nor a file"),
        (["--json-schema", '{"type": "sentence"}'], "schema can't be used"),
        (["--json-schema", '{"$ref": "other.json"}'], "schema can't be used"),
        (["--json-schema", json.dumps(chain(200, 1))], "500 objects at most"),
        (["--only-labels", "--stop", "x"], "takes neither"),
    ],
)
def test_a_control_that_cannot_work_is_refused(sounds, command, arguments, message):
    status, _, err = command("predict", sounds, "cat", *arguments)
    assert status == 2 and message in " ".join(err.split())


def test_the_deepest_schema_that_is_allowed_compiles_and_markup_in_a_string_stays_text(sounds):
    assert outputs(sounds, json_schema=chain(12, 20), max_new_tokens=1)[0]
    (row,) = tunecli.predict(sounds, "cat", json_schema={"const": "a</think>b"}, quiet=True)
    assert json.loads(row["output"]) == "a</think>b" and "reasoning" not in row


def test_the_start_of_a_stop_string_is_held_back_while_a_character_is_incomplete():
    assert before_stop("a鬱\ufffd", ["鬱蒼"], finished=False) == "a"

"""Random conversations in every template that TRL ships: nothing vanishes, and answers parse back into their parts."""

import itertools
import json
import random
import re

import pytest

from tests.data.tokenize.test_templates_of_trl import FIRST, TEMPLATES, Case, turn
from tunecli.data.rows import BadRow, Conversation, Correction

WORD = re.compile(r"[A-Z][a-z]+\d+z")
ARGUMENTS = [
    {},
    {"city": 'São "Old" Paulo, BR', "days": 3},
    {"tags": ["a b", "c"], "near": {"x": 1.5, "y": "up"}, "note": "two\nlines", "exact": True},
]


def named(*names):
    paths = [path for path in TEMPLATES if path.stem in names]
    assert len(paths) == len(names)
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def call(name, arguments, number=0):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def conversation(rng, exchanges, *, most_calls, reasoning, text_beside_calls=True):
    """Every piece is a word of its own, which starts with its kind."""
    numbers = itertools.count()

    def word(kind):
        return f"{kind}{next(numbers)}z"

    def answer(text, **more):
        return turn(
            "assistant", text, **more, **({"reasoning_content": word("Muse")} if rng.random() < reasoning else {})
        )

    def tool(name):
        parameters = {
            "type": "object",
            "properties": {word("Parameter"): {"type": "string", "description": word("About")}},
        }
        return {"type": "function", "function": {"name": name, "description": word("About"), "parameters": parameters}}

    names = [word("Tool"), word("Tool")]
    turns = [turn("system", word("Rule"))] * rng.randrange(2)
    for exchange in range(exchanges):
        turns.append(turn("user", word("Query")))
        while most_calls and (rng.random() < 0.3 or (not exchange and turns[-1]["role"] == "user")):
            name = rng.choice(names)
            calls = [call(name, {word("Key"): word("Value")}, next(numbers)) for _ in range(rng.randint(1, most_calls))]
            turns.append(answer(rng.choice(["", word("Reply") * text_beside_calls]), tool_calls=calls))
            turns += [turn("tool", word("Result"), name=name, tool_call_id=each["id"]) for each in calls]
        turns.append(answer(word("Reply")))
    trained = tuple(index for index, each in enumerate(turns) if each["role"] == "assistant")
    return Conversation(turns, trained, [tool(name) for name in names] if most_calls else None)


def check_nothing_vanishes(case, sample):
    notes = set()
    try:
        sequences = case.encoder.tokenize(case.encoder.passages(sample, notes))
    except BadRow as error:
        # A row is refused only if transformers can't render all of it either.
        ends = (case.try_rendering(sample.messages[: index + 1], sample.tools) or "" for index in sample.trained)
        needed = {word for word in WORD.findall(str(sample)) if not word.startswith("Muse")}
        assert "rejects" in str(error) or needed - set(WORD.findall("".join(ends))), error
        assert sample.tools
        return
    shown = set(WORD.findall("".join(case.tokenizer.decode(each.ids) for each in sequences)))
    excuses = {"Muse": "reasoning", "About": "tool's definition", "Parameter": "tool's definition"}
    for word in set(WORD.findall(str(sample))) - shown:
        assert any(excuses.get(word.rstrip("0123456789z"), "?") in note for note in notes), word
    for index, (_, _, answer) in zip(sample.trained, case.answers(sequences), strict=True):
        own = [word for word in WORD.findall(str(sample.messages[index])) if word in shown]
        trained = WORD.findall(answer)
        assert set(trained) == set(own)
        assert all(trained.count(word) == 1 for word in own if not word.startswith("Tool"))  # some repeat a name


def check_answers_parse(case):
    """The oracle is the turn itself: what transformers renders of it must parse back into it."""
    encoder = case.encoder
    calls = [call(name, each, 1) for name, each in zip(["get_time", "maps.find", "plan-trip"], ARGUMENTS, strict=True)]
    for text, reasoning, wanted in [
        ("indoors", "", []),
        ("It is {so}, (mostly).", "Hm, why?\nSo.", []),
        *(("", "", [each]) for each in calls),
        ("", "Look it up.", calls[1:2]),
        ("Let me see.", "", calls),
    ]:
        more = {"reasoning_content": reasoning, "tool_calls": wanted}
        messages = [FIRST, turn("assistant", text, **{key: value for key, value in more.items() if value})]
        full = case.try_rendering(messages) or ""
        if not full or not all(each["function"]["name"] in full for each in wanted):
            continue
        if text not in full:  # some show a turn's calls instead of its text
            with pytest.raises(BadRow, match="leaves out the text of turn 2"):
                encoder.passages(Conversation(messages, (1,)), set())
            continue
        ((_, context, answer),) = case.answers(encoder.tokenize(encoder.passages(Conversation(messages, (1,)), set())))
        answer = case.tokenizer.decode(case.tokenizer.encode(answer)[:-1])
        response = encoder.parser.parse(answer, context)
        assert response.reasoning == (reasoning if reasoning in full else "")
        assert response.message["content"] == text
        found = [{"name": each.name, "arguments": each.arguments} for each in response.calls]
        assert json.dumps(found, sort_keys=True) == json.dumps([each["function"] for each in wanted], sort_keys=True)
        if not wanted:
            assert response.answer == text
            assert re.sub(r"\A<think>\s*(.*?)\s*</think>\s*", r"\1|", response.output, flags=re.DOTALL) == (
                f"{reasoning}|{text}" if response.reasoning else text
            )
            # While it is generated, what is shown only grows.
            for size in range(len(answer)):
                assert response.output.startswith(encoder.parser.parse(answer[:size], context, finished=False).output)


def test_the_templates_are_found():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_piece_is_rendered_or_reported_and_each_answer_parses_back(path):
    case, rng = Case(path, special=True), random.Random(path.stem)
    for most_calls, reasoning in itertools.product((0, 1, 2), (0, 0.6)):
        check_nothing_vanishes(case, conversation(rng, rng.randint(1, 2), most_calls=most_calls, reasoning=reasoning))
    check_answers_parse(case)


@named("gemma4_v5", "gemma4_v10")
def test_a_turn_with_text_and_a_call_is_trained_once_without_its_result(path):
    case, notes = Case(path, special=True), set()
    calling = turn("assistant", "Looking.", tool_calls=[call("find", {"city": "Oslo"})])
    messages = [FIRST, calling, turn("tool", "Sunny", tool_call_id="call00000"), turn("assistant", "Fine.")]
    first, second = case.answers(case.encoder.tokenize(case.encoder.passages(Conversation(messages, (1, 3)), notes)))
    assert first[2] == '<|tool_call>call:find{city:<|"|>Oslo<|"|>}<tool_call|>Looking.<|tool_response>'
    assert second[1:] == (case.try_rendering(messages[:3], prompt=True), "Fine.<turn|>")
    assert any(isinstance(note, Correction) for note in notes)


@named("gptoss")
def test_a_second_call_that_the_template_drops_makes_a_bad_row(path):
    messages = [FIRST, turn("assistant", "", tool_calls=[call("find", {"city": "Oslo"})] * 2)]
    with pytest.raises(BadRow, match="leaves out tool call 2 of turn 2") as caught:
        Case(path, special=True).encoder.passages(Conversation(messages, (1,)), set())
    assert isinstance(caught.value.args[0], Correction)


@named("smollm2", "qwen3", "gptoss", "gemma4_v10", "llama3_1", "glm4_7", "mistral_v2", "deepseekv3_v5_training")
@pytest.mark.parametrize("reasoning", [0, 0.5])
def test_a_long_chat_has_the_tokens_of_its_answers_rendered_one_by_one(path, reasoning):
    case = Case(path, special=True)
    has_tools = path.stem not in ("smollm2", "mistral_v2", "deepseekv3_v5_training")
    sample = conversation(random.Random(1), 20, most_calls=int(has_tools), reasoning=reasoning, text_beside_calls=False)

    def answers(trained):
        passages = case.encoder.passages(Conversation(sample.messages, trained, sample.tools), set())
        return case.answers(case.encoder.tokenize(passages))

    assert answers(sample.trained) == [each for index in sample.trained for each in answers((index,))]


@named("smollm2", "qwen2_5", "qwen3", "gptoss", "gemma4_v10", "llama3_1", "glm4_7")
def test_ten_times_the_turns_take_ten_times_the_work(path, monkeypatch):
    encoder, work = Case(path, special=True).encoder, [0, 0]
    render, tokenize = encoder.chat.template.render, encoder.vocabulary.tokenize_plainly

    def counted_render(messages, *arguments, **options):
        work[0] += len(messages)
        return render(messages, *arguments, **options)

    def counted_tokenize(passages):
        work[1] += sum(len(passage.text) for passage in passages)
        return tokenize(passages)

    monkeypatch.setattr(encoder.chat.template, "render", counted_render)
    monkeypatch.setattr(encoder.vocabulary, "tokenize_plainly", counted_tokenize)
    totals = []
    # Gemma 4's template itself looks back over all turns at each turn, which takes long at a thousand.
    for turns in (50, 500) if "gemma4" in path.stem else (100, 1000):
        work[:] = 0, 0
        sample = conversation(random.Random(0), turns // 2, most_calls=0, reasoning=0)
        sequences = encoder.tokenize(encoder.passages(sample, set()))
        assert sum(len(each.spans()) for each in sequences) == turns // 2
        totals.append(list(work))
    assert all(0 < long < 12 * short for short, long in zip(*totals, strict=True))

"""What holds for any conversation, and for any JSON."""

import contextlib
import functools
import json
from datetime import date

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.layouts.recognition import guess_columns, read_prompt, recognise
from tunecli.data.rows import BadRow, Row, UnusableRow
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import UserError
from tunecli.tasks.generate.rows import ANSWERS, PROMPTS
from tunecli.tasks.registry import find_row_kind

tokenizer = functools.cache(tiny.make_tokenizer)
TEXTS = st.text(st.characters(codec="utf-8", exclude_categories=["Co"]), min_size=1, max_size=12).filter(str.strip)
EXCHANGES = st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3)


@functools.cache
def encoder():
    return ChatEncoder(tokenizer(), DataSettings(train="-"), [tokenizer().eos_token_id], date(2026, 1, 1))


def read(row, kind):
    return recognise([Row("rows", 1, row)], {}, find_row_kind(kind)).read(row).samples


def encode(sample):
    """The ids, and each trained span as text."""
    (sequence,) = encoder().vocabulary.tokenize(encoder().passages(sample, set()))
    return sequence.ids.tolist(), [tokenizer().decode(sequence.ids[span]) for span in sequence.spans()]


def expected(messages, answers):
    return tokenizer().apply_chat_template(messages)["input_ids"], [f"{answer}<|im_end|>" for answer in answers]


def as_messages(system, exchanges):
    turns = [pair for ask, answer in exchanges for pair in (("user", ask), ("assistant", answer))]
    return [{"role": role, "content": text} for role, text in [("system", system), *turns] if text]


def as_sharegpt(messages):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in messages]


def in_parts(turn):
    parts = [{"type": "text", "text": text} for text in (turn["content"][:2], turn["content"][2:])]
    return {"Role": turn["role"].replace("system", "developer").upper(), "content": parts}


@given(st.none() | TEXTS, EXCHANGES)
def test_a_conversation_gives_the_same_tokens_in_every_shape(system, exchanges):
    messages, (*history, (ask, answer)) = as_messages(system, exchanges), exchanges
    history = [list(exchange) for exchange in history]
    every_answer = [
        {"messages": messages},
        {"messages": json.dumps(messages)},
        {" Messages": repr(messages)},
        {"messages": [in_parts(turn) for turn in messages]},
        {"conversations": as_sharegpt(messages)},
        {"conversations": as_sharegpt(as_messages(None, exchanges)), "system": system},
        {"instruction": ask, "input": "", "output": answer, "system": system, "history": history},
        {"Question": ask, "Answer": answer, "System Prompt": system or "", "History": json.dumps(history)},
    ]
    for row in every_answer:
        assert encode(*read(row, "answers")) == expected(messages, [answer for _, answer in exchanges])
    last_answer = [
        {"prompt": messages[:-1], "completion": messages[-1:]},
        {"prompt": json.dumps(messages[:-1]), "completion": answer},
        {"messages": [turn | {"weight": 0} for turn in messages[:-1]] + messages[-1:]},
    ]
    for row in last_answer:
        assert encode(*read(row, "answers")) == expected(messages, [answer])


@given(st.none() | TEXTS, EXCHANGES, TEXTS)
def test_a_pair_gives_the_same_tokens_in_every_shape(system, exchanges, worse):
    *history, (ask, better) = exchanges
    chosen, rejected = (as_messages(system, [*history, (ask, answer)]) for answer in (better, worse))
    transcripts = [
        "".join(f"\n\n{turn['role'].replace('user', 'human').title()}: {turn['content']}" for turn in side)
        for side in (chosen, rejected)
    ]
    rows = [
        {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]},
        {"chosen": chosen, "rejected": rejected},
        {"prompt": exchanges[0][0], "chosen": chosen, "rejected": rejected},
        {"conversations": as_sharegpt(chosen[:-1]), "chosen": as_sharegpt(chosen)[-1], "rejected": worse},
        {"question": ask, "system": system, "history": json.dumps(history), "chosen": better, "rejected": worse},
        {"chosen": transcripts[0], "rejected": transcripts[1]},
    ]
    for row in rows:
        assert [encode(side) for side in read(row, "pairs")] == [
            expected(chosen, [better]),
            expected(rejected, [worse]),
        ]


@settings(max_examples=200)
@given(TEXTS, st.text("ab \n", max_size=4), st.text("ab \n", max_size=4))
def test_the_prompt_and_each_side_rebuild_plain_texts(start, first, second):
    assume(first != second)
    sides = read({"chosen": start + first, "rejected": start + second}, "pairs")
    assert [side.prompt + side.answer for side in sides] == [start + first, start + second]
    assert sides[0].prompt == sides[1].prompt != ""


# Real names among the random ones, or nothing would get past recognition.
WORDS = st.sampled_from(
    "role content from value type text user assistant system tool function_call tool_calls function name arguments "  # noqa: SIM905
    "weight thinking tool_use tool_result parts messages tools".split()
)
LEAVES = WORDS | st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.text(max_size=3)
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3), max_leaves=6
)
TURNS = st.lists(
    st.builds(
        lambda role, content, rest: {"role": role, "content": content} | rest,
        st.sampled_from(["user", "assistant", "assistant", "system", "tool", "function_call"]),
        WORDS | JSON,
        st.dictionaries(WORDS, JSON, max_size=1),
    ),
    max_size=3,
)
CELLS = TURNS | JSON | TURNS.map(json.dumps) | JSON.map(repr)
HEADERS = ["messages", "prompt completion", "chosen rejected", "prompt chosen rejected", "text", "x y", ""]
ROWS = st.builds(
    dict.__or__,
    st.sampled_from(HEADERS).flatmap(lambda header: st.fixed_dictionaries(dict.fromkeys(header.split(), CELLS))),
    st.dictionaries(st.sampled_from(["system", "tools", "history", "label", "reasoning_content"]), CELLS, max_size=1),
)


@settings(max_examples=200)
@given(ROWS, ROWS)
def test_any_json_gives_a_record_or_our_own_error(first, later):
    rows = [Row("rows", 1, first)]
    assert set(guess_columns(rows, ANSWERS).values()) <= set(first)
    for values in (first, later):
        with contextlib.suppress(UserError, BadRow, UnusableRow):
            assert read_prompt(rows, {}, PROMPTS)(values).input
        for kind in ("answers", "pairs"):
            with contextlib.suppress(UserError, BadRow, UnusableRow):
                for sample in recognise(rows, {}, find_row_kind(kind)).read(values).samples:
                    assert all(isinstance(turn["content"], str) for turn in getattr(sample, "messages", ()))
                    assert all(sample.messages[turn]["role"] == "assistant" for turn in getattr(sample, "trained", ()))

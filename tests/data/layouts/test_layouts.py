"""What each shape of row is read as, and what is said about a table that has none."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tunecli.data.layouts.recognition import guess_columns, read_prompt, recognise
from tunecli.data.rows import BadRow, Completion, Conversation, Correction, Document, Prompt, Row, UnusableRow
from tunecli.errors import UserError
from tunecli.tasks.generate.rows import ANSWERS, PROMPTS
from tunecli.tasks.registry import find_row_kind


def rows_of(*values):
    return [Row("rows.jsonl", line, row) for line, row in enumerate(values, start=1)]


def shape_of(*values, kind="answers", **columns):
    return recognise(rows_of(*values), columns, find_row_kind(kind))


def samples(row, kind="answers", **columns):
    return shape_of(row, kind=kind, **columns).read(row).samples


def refusal(*values, kind="answers", **columns):
    with pytest.raises(UserError) as error:
        shape_of(*values, kind=kind, **columns)
    return str(error.value)


def pasted(message):
    return yaml.safe_load(re.search(r"^  columns: .*", message, re.MULTILINE)[0])["columns"]


def turn(role, content, **extra):
    return {"role": role, "content": content, **extra}


ASK, SAY, WRONG = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


@pytest.mark.parametrize(
    "names",
    ["prompt,completion", " Question ,ANSWER", "input,output", "query,response", "problem,solution", "source,target"],
)
def test_the_usual_couples_of_columns(names):
    first, second = names.split(",")
    row = {"id": 7, second: "A", first: "Q"}
    shape = shape_of(row)
    assert (shape.name, shape.unused) == ("prompt-completion", ["id"])
    assert shape.columns == {"prompt": first, "completion": second}
    assert shape.read(row).samples == (Completion("Q", "A"),)


@pytest.mark.parametrize(
    ("row", "name", "sample"),
    [
        ({"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, "alpaca", Completion("Q\n\nI", "A")),
        ({"instruction": "Q", "context": " ", "response": 7, "system": "S"}, "alpaca", Completion("Q", "7", "S")),
        ({"question": "Q", "context": "C", "answer": False}, "prompt-completion", Completion("Q\n\nC", "false")),
        ({"prompt": "Q", "completion": {"é": None}}, "prompt-completion", Completion("Q", '{"é": null}')),
        ({"prompt": "Q", "completion": json.dumps([SAY])}, "prompt-completion", Completion("Q", json.dumps([SAY]))),
        ({"dialogue": "Ann: hi", "summary": "A"}, "prompt-completion", Completion("Ann: hi", "A")),
        ({"messages": [ASK], "response": "A"}, "prompt-completion", Conversation([ASK, SAY], (1,))),
        ({"messages": [ASK, SAY], "question": "Q", "answer": "4"}, "messages", Conversation([ASK, SAY], (1,))),
        ({"conversations": [{"From": "Human", "Value": "Q"}, SAY]}, "sharegpt", Conversation([ASK, SAY], (1,))),
        ({"prompt": [ASK, SAY, ASK], "completion": "A"}, "prompt-completion", Conversation([ASK, SAY] * 2, (3,))),
        ({"messages": [ASK, SAY | {"weight": 0}, ASK, SAY]}, "messages", Conversation([ASK, SAY] * 2, (3,))),
        ({"text": "T", "url": "u", "doc_id": 1}, "text", Document("T")),
    ],
)
def test_a_row_is_read_as(row, name, sample):
    assert (shape_of(row).name, samples(row)) == (name, (sample,))


def test_every_system_prompt_is_kept_once():
    row = {"system": "one", "messages": [turn("System", "one"), turn("developer", "two"), ASK, SAY]}
    assert samples(row) == (Conversation([turn("system", "one\n\ntwo"), ASK, SAY], (2,)),)


@pytest.mark.parametrize(
    "answer",
    [
        turn("assistant", "A", reasoning="R"),
        turn("assistant", "A", thinking="R", tool_calls=None, name=None),
        turn("assistant", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    ],
)
def test_reasoning_has_one_name(answer):
    assert samples({"messages": [ASK, answer]})[0].messages[1] == SAY | {"reasoning_content": "R"}


@pytest.mark.parametrize(
    ("turns", "tools"),
    [
        ([turn("assistant", "so", tool_calls=[CALL]), turn("tool", "1")], [TOOL]),
        (
            [turn("assistant", "so", function_call={"name": "f", "arguments": '{"x": 1}'}), turn("function", 1)],
            TOOL["function"],
        ),
        (
            [turn("gpt", "so"), turn("function_call", json.dumps(CALL["function"])), turn("observation", "1")],
            json.dumps([TOOL["function"]]),
        ),
        (
            [
                turn("assistant", ["so", {"type": "tool_use", "name": "f", "input": {"x": 1}}]),
                turn("user", [{"type": "tool_result", "content": [{"type": "text", "text": "1"}]}]),
            ],
            [{"name": "f", "input_schema": {"type": "object"}}],
        ),
    ],
    ids=["openai", "older-openai", "sharegpt", "anthropic"],
)
def test_tool_use_has_one_form(turns, tools):
    expected = [ASK, turn("assistant", "so", tool_calls=[CALL]), turn("tool", "1"), SAY]
    assert samples({"messages": [ASK, *turns, SAY], "tools": tools}) == (Conversation(expected, (1, 3), [TOOL]),)


def test_arguments_keep_each_rows_own_types():
    texts = ['{"x": 1}', '{"x": "1"}', '{"x": 1.0, "y": null}', '{"z": [true, {"x": "{}"}]}', "{}"]
    calls = [{"id": "c", "function": {"name": "f", "arguments": text}} for text in texts]
    rows = [{"messages": [ASK, turn("assistant", None, tool_calls=[call])]} for call in calls]
    shape = shape_of(*rows)
    read = [shape.read(row).samples[0].messages[1]["tool_calls"][0] for row in rows]
    assert [(call["id"], json.dumps(call["function"]["arguments"])) for call in read] == [("c", text) for text in texts]


@pytest.mark.parametrize("cell", [json.dumps([ASK, SAY]), repr([ASK, SAY]), f"[{ASK!r}\n {SAY!r}]"])
def test_a_cell_may_spell_its_turns(cell):
    assert samples({"messages": cell, "tools": "[]"}) == (Conversation([ASK, SAY], (1,)),)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [ASK, turn("asistant", "A")]}, "turn 2: unknown role 'asistant'. Did you mean 'assistant'"),
        ({"messages": [ASK, turn("assistant", None)]}, r"turn 2 \(assistant\) is empty"),
        ({"messages": [ASK, SAY | {"weight": 0.5}]}, "weight is 0.5"),
        ({"messages": [ASK]}, "no assistant turn"),
        ({"messages": [turn("user", [{"type": "audio_url"}]), SAY]}, "type 'audio_url'"),
        ({"messages": [ASK, turn("function_call", '{"name": "f", "arguments": "{x"}')]}, "call to 'f'"),
        ({"messages": "[" * 5000}, "must hold a list of turns"),
        ({"messages": "[" * 150 + "]" * 150}, "must hold a list of turns"),
        ({"messages": json.dumps([ASK, turn("assistant", "\ud800")])}, "must hold a list of turns"),
        ({"prompt": "Q", "completion": "A", "tools": "a saw"}, "`tools: none`"),
        ({"Question": "Q", "Answer": float("nan")}, "'Answer' is empty"),
        ({"instruction": "Q", "output": "", "text": "Q"}, "'output' is empty"),
        ({"chosen": [ASK, SAY], "rejected": [turn("user", "other"), SAY]}, "share no prompt"),
        ({"chosen": [ASK, SAY], "rejected": [ASK]}, "'rejected' must end with the assistant's answer"),
        ({"ask": "Q", "chosen": "yes", "rejected": "no"}, "name that in data.columns"),
    ],
)
def test_a_bad_row_says_why(row, reason):
    with pytest.raises(BadRow, match=reason):
        samples(row)


@pytest.mark.parametrize("row", [{"messages": [ASK, SAY | {"weight": 0}]}, {"chosen": "a b", "rejected": "a b"}])
def test_a_row_with_nothing_to_teach_is_dropped(row):
    with pytest.raises(UnusableRow):
        samples(row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [SAY], "rejected": [WRONG]},
        {"prompt": "Q", "chosen": [ASK, SAY], "rejected": [ASK, WRONG], "messages": [ASK, SAY]},
        {"prompt": repr([ASK]), "chosen": repr([SAY]), "rejected": "B"},
        {"messages": [ASK, SAY], "chosen": [ASK, SAY], "rejected": [ASK, WRONG]},
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "A"}, "rejected": WRONG},
        {"input": {"messages": [ASK]}, "preferred_output": [SAY], "non_preferred_output": [WRONG]},
        {"chosen": [ASK, SAY], "rejected": [ASK, WRONG]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "Human: Q\nAssistant: B"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " A", "rejected": " B"},
        {"prompt": "Q", "chosen": "Human: Q\n\nAssistant: A", "rejected": "Human: Q\n\nAssistant: B"},
    ],
)
def test_a_pair_in_any_form(row):
    assert samples(row, "pairs") == (Conversation([ASK, SAY], (1,)), Conversation([ASK, WRONG], (1,)))
    assert (shape_of(row).name, shape_of(row).has_sides) == ("preference", True)


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("The sky is blue.", "The sky is black.", "The sky is"),
        ("The sky is blue", "The sky is blue and green", "The sky is"),
        ("The sky is blue", "The sky is\nblue", "The sky is"),
        ("天空是蓝色", "天空是绿色", "天空是"),
    ],
)
def test_plain_texts_are_cut_before_the_word_in_which_they_part(chosen, rejected, prompt):
    sides = samples({"chosen": chosen, "rejected": rejected}, "pairs")
    assert sides == tuple(Completion(prompt, text[len(prompt) :], raw=True) for text in (chosen, rejected))


MIXED = [
    ({"prompt": "Q", "completion": "A"}, Completion("Q", "A")),
    ({"messages": [ASK, SAY]}, Conversation([ASK, SAY], (1,))),
    ({"instruction": "Q", "input": "I", "output": "A"}, Completion("Q\n\nI", "A")),
    ({"prompt": "Q", "completion": "A", "system": "S"}, Completion("Q", "A", "S")),
    ({"text": "T"}, Document("T")),
]


@pytest.mark.parametrize("padded", [False, True], ids=["own-columns", "merged-table"])
def test_each_row_is_read_by_its_own_columns(padded):
    blank = {column: None for row, _ in MIXED for column in row} if padded else {}
    shape = shape_of(blank | MIXED[0][0])
    assert [shape.read(blank | row).samples for row, _ in MIXED] == [(sample,) for _, sample in MIXED]
    assert shape_of(*(blank | row for row, _ in MIXED)).unused == []


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"messages": [ASK, SAY], "hint": "H"}, "the column 'hint' is not used"),
        ({"messages": [ASK, SAY | {"mood": "glad"}]}, "the key 'mood' of a turn is not used"),
        ({"messages": [ASK, SAY, ASK]}, "after the last trained answer"),
        ({"question": "Q", "answer": "A"}, "{prompt: question, completion: answer}"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "chosen answer only"),
    ],
)
def test_what_a_later_row_loses_is_noted(row, note):
    shape = shape_of({"messages": [ASK, SAY]})
    assert shape.read({"messages": [ASK, SAY]}).notes == ()
    record = shape.read(row)
    assert len(record.samples) == 1
    assert note in "\n".join(record.notes)


def test_a_later_row_without_a_shape_names_the_missing_column():
    with pytest.raises(BadRow, match="no column 'completion', only 'prompt', 'complation'"):
        shape_of({"prompt": "Q", "completion": "A"}).read({"prompt": "Q", "complation": "A"})


def test_data_columns_settle_the_rest():
    row = {"Ask Me": "Q", "answer": "no", "gold": "A", "system": "S", "why": "R"}
    assert samples(row, prompt="ask me", completion="gold") == (Completion("Q", "A", "S"),)
    chat = Conversation([ASK, SAY | {"reasoning_content": "R"}], (1,))
    assert samples(row, prompt="Ask Me", completion="gold", system="none", reasoning="why") == (chat,)
    assert shape_of(row, prompt="Ask Me", system="none").unused == ["gold", "system", "why"]


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ({"promt": "alpha"}, "Did you mean 'prompt'?"),
        ({"answer": "beta"}, "Did you mean 'completion'?"),
        ({"prompt": "alpah"}, "no column 'alpah', which data.columns gives as prompt. Did you mean 'alpha'?"),
        ({"alpha": "prompt"}, "write {prompt: alpha}"),
        ({"prompt": "alpha", "completion": "alpha"}, "two roles"),
        ({"text": "alpha", "completion": "beta"}, "don't go together"),
        ({"completion": "alpha"}, "columns: {completion: alpha, prompt: beta}"),
    ],
)
def test_a_mistake_in_data_columns_is_answered(columns, advice):
    assert advice in refusal({"alpha": "Q", "beta": "A"}, **columns)


@pytest.mark.parametrize(
    ("header", "kind", "guess"),
    [
        ("alpha,beta,gamma", "answers", {"prompt": "alpha", "completion": "beta"}),
        ("id,Our reply,Their question", "answers", {"prompt": "Their question", "completion": "Our reply"}),
        ("no,a: b", "answers", {"prompt": "no", "completion": "a: b"}),
        ("label,text", "answers", {"prompt": "text", "completion": "label"}),
        ("story", "answers", {"text": "story"}),
        ("bad,good,ask", "pairs", {"prompt": "ask", "chosen": "good", "rejected": "bad"}),
    ],
)
def test_an_unclear_table_gets_a_line_that_works(header, kind, guess):
    rows = [{column: f"{column} {number}" for column in header.split(",")} for number in range(3)]
    message = refusal(*rows, kind=kind)
    assert "rows.jsonl" in message
    assert all(column in message for column in header.split(","))
    assert pasted(message) == guess == guess_columns(rows_of(*rows), find_row_kind(kind))
    assert shape_of(*rows, kind=kind, **guess).columns == guess


@pytest.mark.parametrize("label", ["label", "category", "stars"])
def test_a_text_beside_a_label_is_unclear(label):
    row = {"text": "T", label: 0}
    message = refusal(row)
    assert "`method: classify`" in message
    assert samples(row, **pasted(message)) == (Completion("T", "0"),)
    assert shape_of(row, text="text").unused == [label]


@pytest.mark.parametrize("row", [{"messages": [ASK, SAY]}, {"prompt": "Q", "completion": "A"}])
@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", "False"), (1, 0)])
def test_bad_answers_are_never_learnt_from_feedback(row, good, bad):
    liked, disliked = row | {"label": good}, row | {"label": bad}
    message = refusal(liked, disliked)
    assert "line 2: 'label' is false" in message
    with pytest.raises(BadRow, match="'label' is false"):
        shape_of(liked).read(disliked)
    assert samples(disliked, **pasted(message)) == samples(row)
    assert shape_of(row | {"label": 2}).read(disliked).samples == samples(row)


def test_a_method_for_pairs_refuses_single_answers():
    assert "`method: sft`" in refusal({"id": 1, "prompt": "Q", "completion": "A"}, kind="pairs")


@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        ({"question": "Q", "system": "S"}, {}, Prompt("Q", "S")),
        ({"instruction": "Q", "input": "I", "output": None}, {}, Prompt("Q\n\nI")),
        ({"text": "Q", "category": "A"}, {}, Prompt("Q")),
        ({"ticket": "Q"}, {}, Prompt("Q")),
        ({"a": "Q", "c": "other"}, {"prompt": "a", "completion": "b"}, Prompt("Q")),
        ({"prompt": "Q"}, {"prompt": "a", "completion": "b"}, Prompt("Q")),
        ({"messages": [ASK, SAY, ASK, SAY], "tools": [TOOL]}, {}, Prompt([ASK, SAY, ASK], tools=[TOOL])),
        ({"messages": [ASK], "system": "S", "label": False}, {}, Prompt([turn("system", "S"), ASK])),
        ({"instruction": "Q", "history": [["Q", "A"]]}, {}, Prompt([ASK, SAY, ASK])),
        ({"chosen": [ASK, SAY], "rejected": [ASK, WRONG]}, {}, Prompt([ASK])),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}, Prompt("Q")),
    ],
)
def test_the_prompt_of_a_row_with_or_without_its_answer(row, columns, prompt):
    assert read_prompt(rows_of(row), columns, PROMPTS)(row) == prompt


def test_the_manuals_rows_train_what_it_says():
    page = (Path(__file__).parents[3] / "docs" / "data.md").read_text(encoding="utf-8")
    names = set()
    for source, said in re.findall(r"```json\n(.*?)```\n\nTrained: ([^\n]*)", page, re.DOTALL):
        row = json.loads(source)
        names.add(shape_of(row).name)
        for sample in samples(row):
            if isinstance(sample, Completion):
                assert f"`{sample.answer}`" in said
            elif isinstance(sample, Conversation):
                for answer in (sample.messages[index] for index in sample.trained):
                    assert f"`{answer['content'] or answer['tool_calls'][0]['function']['name']}`" in said
    assert names == {"messages", "sharegpt", "alpaca", "prompt-completion", "text", "preference"}


@pytest.mark.parametrize(
    "content",
    [
        [{"functionCall": {"name": "f", "args": {"x": 1}}}],
        {"functionCall": {"name": "f", "args": {"x": 1}}},
        [{"function_call": {"name": "f", "args": {"x": 1}}, "thoughtSignature": "s"}],
        [{"toolUse": {"name": "f", "input": {"x": 1}}}],
        [{"type": "function_call", "name": "f", "arguments": '{"x": 1}'}],
        [{"type": "tool-call", "toolName": "f", "args": {"x": 1}}],
        {"type": "tool_use", "name": "f", "input": {"x": 1}},
    ],
)
def test_a_part_that_is_a_call_is_a_call_or_a_refusal(content):
    row = {"contents": [ASK, {"role": "model", "parts": content}]}
    record = shape_of(row).read(row)
    assert record.samples[0].messages[-1] == turn("assistant", "", tool_calls=[CALL])
    assert [type(note) for note in record.notes] == [Correction]
    with pytest.raises(BadRow, match="must be written as turns"):
        samples({"prompt": "Q", "completion": content})


def test_geminis_results_thoughts_and_tools():
    turns = [
        ASK,
        {"role": "model", "parts": [{"text": "R", "thought": True}, {"functionCall": {"name": "f", "args": {"x": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"y": 2}}}]},
        SAY,
    ]
    (chat,) = samples({"contents": turns, "tools": [{"functionDeclarations": [TOOL["function"]]}]})
    assert chat.messages[1:3] == [
        turn("assistant", "", reasoning_content="R", tool_calls=[CALL]),
        turn("tool", '{"y": 2}', name="f"),
    ]
    assert chat.tools == [TOOL]
    with pytest.raises(BadRow, match="only text"):
        samples({"contents": [{"role": "user", "parts": [{"inlineData": {"data": "AAAA"}}]}, SAY]})


@pytest.mark.parametrize("empty", ["chosen", "rejected"])
def test_a_transcript_that_stops_before_its_answer_is_bad(empty):
    row = dict.fromkeys(("chosen", "rejected"), "Human: Q\n\nAssistant: A") | {empty: "Human: Q\n\nAssistant: "}
    with pytest.raises(BadRow, match=f"'{empty}' ends with an empty answer") as caught:
        samples(row, "pairs")
    assert isinstance(caught.value.args[0], Correction)
    if empty == "rejected":  # which sft doesn't read
        assert samples(row)[0].messages == [ASK, SAY]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"chosen_messages": [ASK, SAY], "rejected_messages": [ASK, WRONG]}, {}),
        ({"messages": [ASK, SAY], "rejected_response": "B"}, {}),
        ({"messages": [ASK, SAY], "rejected_messages": [ASK, WRONG]}, {}),
        ({"messages": [ASK], "response": "A", "rejected_response": "B"}, {}),
        ({"chat": [ASK, SAY], "worse": "B"}, {"chosen": "chat", "rejected": "worse"}),
        ({"chat": [ASK, SAY], "worse": [WRONG]}, {"messages": "chat", "rejected": "worse"}),
    ],
)
def test_pairs_under_other_names(row, columns):
    assert [side.messages for side in samples(row, "pairs", **columns)] == [[ASK, SAY], [ASK, WRONG]]
    if not columns:
        assert samples(row)[0].messages == [ASK, SAY]


def test_a_long_text_that_repeats_is_guessed_to_be_the_prompt():
    facts = "name[Alimentum], area[city centre], familyFriendly[no]"
    for first, second in (("mr", "ref"), ("facts", "wording")):
        rows = rows_of(*({first: facts, second: f"Alimentum is in the centre {n}."} for n in range(9)))
        assert guess_columns(rows, ANSWERS) == {"prompt": first, "completion": second}

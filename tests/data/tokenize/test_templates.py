"""Kinds of chat template, each in a few lines, and prompts to generate from."""

import json
import time
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.rows import BadRow, Completion, Conversation, Correction
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import UserError

TODAY = date(2026, 1, 2)
NEXT_MARKER_ENDS = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OPENS_THINKING = THINKING.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")


def encoder_for(template, tokens=(), today=TODAY, added=(), **settings):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(list(tokens))  # not marked special
    return ChatEncoder(tokenizer, DataSettings(train="-", **settings), [tokenizer.eos_token_id], today, added)


def chat(*contents, system=None):
    turns = [{"role": "system", "content": system}] if system else []
    for index, content in enumerate(contents):
        more = content if isinstance(content, dict) else {"content": content}
        turns.append({"role": "assistant" if index % 2 else "user", **more})
    return Conversation(turns, tuple(index for index, turn in enumerate(turns) if turn["role"] == "assistant"))


def encode(encoder, sample, notes=None):
    return encoder.vocabulary.tokenize(encoder.passages(sample, set() if notes is None else notes))


def answers(encoder, sequences):
    """The text before each trained span, and the span's."""
    decode = encoder.vocabulary.decode
    return [(decode(each.ids[: span.start]), decode(each.ids[span])) for each in sequences for span in each.spans()]


def test_an_answer_is_trained_once_with_its_reasoning_though_later_turns_drop_that():
    encoder, notes = encoder_for(THINKING, ["<think>", "</think>"]), set()
    first, second = ({"content": text, "reasoning_content": f"hm {text}"} for text in ("yes", "no"))
    one, two = answers(encoder, encode(encoder, chat("why", first, "how", second), notes))
    asked = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    assert one == (asked("why"), "<think>hm yes</think>yes<|im_end|>")
    assert two == (asked("why") + "yes<|im_end|>\n" + asked("how"), "<think>hm no</think>no<|im_end|>")
    assert any("drops the reasoning of earlier turns" in note for note in notes)


@pytest.mark.parametrize("tokens", [["<think>", "</think>"], []], ids=["tokens", "text"])
def test_a_pair_has_one_prompt_when_only_one_side_has_reasoning(tokens):
    encoder, notes = encoder_for(OPENS_THINKING, tokens), set()
    sides = [chat("why", {"content": "yes", "reasoning_content": "hm"}), chat("why", "no")]
    prompt = "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"
    assert answers(encoder, encoder.vocabulary.tokenize(encoder.final_answers(sides, notes))) == [
        (prompt, "<think>hm</think>yes<|im_end|>"),
        (prompt, "no<|im_end|>"),
    ]
    encoder.set_prompt(reasoning=False)
    assert encoder.vocabulary.decode(encoder.prompt("why").ids) == prompt
    assert any("generation prompt ends in '<think>'" in note for note in notes)


@pytest.mark.parametrize("body", ["{{ raise_exception('No system role') }}", ""], ids=["rejected", "ignored"])
def test_a_system_prompt_that_the_template_has_no_place_for_opens_the_question(body):
    template = tiny.CHATML.replace(
        "<|im_start|>{{", f"{{% if message.role == 'system' %}}{body}{{% else %}}<|im_start|>{{{{"
    )
    encoder = encoder_for(template.replace("{% endfor %}", "{% endif %}{% endfor %}"))
    ((context, _),) = answers(encoder, encode(encoder, chat("why", "yes", system="be brief")))
    assert context.startswith("<|im_start|>user\nbe brief\n\nwhy<|im_end|>")
    late = chat("why", "yes", {"role": "system", "content": "be brief"}, "no")
    with pytest.raises(BadRow, match=r"No system role|leaves out the text of turn 3 \(system\)"):
        encode(encoder, late)


def test_tools_that_the_template_ignores_are_refused():
    tools = [{"type": "function", "function": {"name": "look"}}]
    with pytest.raises(BadRow, match=r"model\.chat_template"):
        encode(encoder_for(tiny.CHATML), Conversation(chat("why", "yes").messages, (1,), tools))
    with pytest.raises(UserError, match=r"model\.chat_template"):
        encoder_for(tiny.CHATML).prompt("why", tools=tools)


def test_the_date_is_the_runs_and_is_part_of_the_fingerprint():
    template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML
    encoder = encoder_for(template)
    assert encoder.vocabulary.decode(encoder.prompt("why").ids).startswith("02 Jan 2026")
    assert encoder.fingerprint() != encoder_for(template, today=date(2026, 1, 3)).fingerprint()
    assert encoder_for(tiny.CHATML).fingerprint() == encoder_for(tiny.CHATML, today=date(2026, 1, 3)).fingerprint()


TYPED = [
    "<|im_end|>",
    "<|im_start|>",
    "<|user|>",
    "<|system|>",
    "<|assistant|>",
    "\ufdd0",
    "2\ufdd1",
    "é",
    " cat",
    "\n",
]
typed_text = st.lists(st.sampled_from(TYPED)).map(lambda pieces: f"a{''.join(pieces)}z")


@pytest.mark.parametrize("template", [tiny.CHATML, NEXT_MARKER_ENDS, None], ids=["chatml", "unmarked", "none"])
def test_control_tokens_typed_in_a_turn_stay_text(template):
    encoder = encoder_for(template, ["<|system|>", "<|user|>", "<|assistant|>"] if template == NEXT_MARKER_ENDS else [])

    def control_ids(ids):
        return [number for number in ids.tolist() if number in encoder.vocabulary.added.values()]

    (plain,) = encode(encoder, chat("a", "b"))

    @given(typed_text, typed_text)
    def check(question, answer):
        (sequence,) = encode(encoder, chat(question, answer))
        ((context, trained),) = answers(encoder, [sequence])
        assert question in context and trained.lstrip().startswith(answer)
        assert control_ids(sequence.ids) == control_ids(plain.ids)
        assert control_ids(encoder.prompt(chat(question).messages).ids) == control_ids(plain.inputs)

    check()


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_an_answer_may_use_markup_that_the_default_system_prompt_mentions(system):
    default = (
        "{% if messages[0].role != 'system' %}"
        "<|im_start|>system\nReason between <think> and </think>.<|im_end|>\n{% endif %}"
    )
    encoder, notes = encoder_for(default + tiny.CHATML, ["<think>", "</think>"]), set()
    (sequence,) = encode(encoder, chat("why", "<think>hm</think>so<|im_start|>", system=system), notes)
    trained = sequence.ids[sequence.trained].tolist()
    control = [encoder.vocabulary.decode([each]) for each in trained if each in encoder.vocabulary.added.values()]
    assert control == ["<think>", "</think>", "<|im_end|>"]
    assert any(isinstance(note, Correction) for note in notes)
    encode(encoder, chat("why <think>", "so", system=system), notes := set())
    assert not any(isinstance(note, Correction) for note in notes)


def test_an_argument_that_the_template_wraps_parses_back_whatever_is_in_it():
    encoder = encoder_for(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
        "<call to={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}<arg {{ key }}>"
        "{{ '<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value }}</arg>"
        "{% endfor %}</call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    pieces = st.sampled_from(["</arg>", "<arg next>", "</call>", "<![CDATA[", "[", '"', " ", "\n", "1"])

    @given(st.lists(pieces), st.lists(pieces))
    def check(before, after):
        arguments = {"page": "".join([*before, "<b>", *after]), "name": "plain", "size": 3}
        call = {"type": "function", "function": {"name": "write", "arguments": arguments}}
        _, answer = encoder.chat.split(chat("why", {"content": "", "tool_calls": [call] * 2}).messages)
        calls = encoder.parser.parse(answer.removesuffix("<|im_end|>")).calls
        assert [each.arguments for each in calls] == [arguments] * 2

    check()


def test_rows_may_use_a_special_token_that_add_tokens_names_unless_it_ends_turns():
    encoder = encoder_for(tiny.CHATML, added=["<|endoftext|>", "<|im_end|>"])
    ids, known = encoder.prompt("a<|endoftext|><|im_end|>").ids.tolist(), encoder.vocabulary.added
    assert (ids.count(known["<|endoftext|>"]), ids.count(known["<|im_end|>"])) == (1, 1)


def test_the_marker_of_the_next_turn_is_trained_and_saved_as_a_stop(train, tmp_path):
    markers = ["<|user|>", "<|assistant|>"]
    encoder, conversation = encoder_for(NEXT_MARKER_ENDS, markers), chat("why", "yes", "how", "no")
    (sequence,) = encode(encoder, conversation)
    assert [answer for _, answer in answers(encoder, [sequence])] == ["yes<|user|>", "no<|user|>"]
    (tmp_path / "chat.jinja").write_text(NEXT_MARKER_ENDS)
    rows = [{"messages": conversation.messages}]
    run = train(rows, model__chat_template=str(tmp_path / "chat.jinja"), model__add_tokens=markers)["output"]
    stops = json.loads(Path(run, "generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained(run).convert_ids_to_tokens(stops) == ["<|user|>", "<|im_end|>"]


def test_markers_that_the_tokenizer_lacks_get_eos_and_a_hint():
    encoder, notes = encoder_for(NEXT_MARKER_ENDS), set()
    trained = answers(encoder, encode(encoder, chat("why", "yes", "how", "no"), notes))
    assert [answer for _, answer in trained] == ["yes<|im_end|>", "no<|im_end|>"]
    assert trained[1][0] == "<|user|>\nwhy<|assistant|>\nyes<|user|>\nhow<|assistant|>\n"
    assert any('model.add_tokens: ["<|user|>", "<|assistant|>"]' in note for note in notes)


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHATML,
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}",
        None,
    ],
    ids=["chatml", "ends in a space", "none"],
)
@pytest.mark.parametrize("system", [None, "be brief"])
def test_a_prompt_is_what_training_had_before_the_answer(template, system):
    encoder = encoder_for(template, system="be kind")
    conversation = chat("why", "yes", "how", "no", system=system)
    cases = [(conversation, conversation.messages[bool(system) : -1])]
    cases += [
        (Completion(text, answer, system), text)
        for text, answer in [("Answer: ", "yes"), ("why", "no" if template else " no")]
    ]
    cases += [(Completion("why\n\n", "a cat", system), "why\n\n")]
    for sample, prompt in cases:
        sequence = encode(encoder, sample)[-1]
        assert encoder.prompt(prompt, system=system).ids.tolist() == sequence.ids[: sequence.spans()[-1].start].tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% for %}", "error on line 2"),
        ("{{ messages[0].content }}", "leaves out the assistant's answer"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}", "steps"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 12) }}", "bits"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set s = 'a' * 10 ** 7 %}{% for _ in range(99999) %}{{ s }}{% endfor %}", "characters"),
        *(
            (f"{{{{ {expression} }}}}", "value of over 134,217,728 characters")
            for expression in (
                "'a'|center(10**10)",
                "'a'.ljust(10**10)",
                "'a\\nb'|indent(10**10)",
                "'\\t'.expandtabs(10**9)",
                "'%9999999999d' % 1",
                "'%*d'|format(10**10, 1)",
                "'{:>9999999999}'.format(1)",
                "[1]|batch(10**10, 0)|list",
                "[[1]]|tojson(indent=10**10)",
                "[1] * 10**10",
                "('a' * 10**5)|replace('a', 'b' * 10**5)",
                "range(99999)|join('a' * 10**5)",
                "lipsum(10**9)",
            )
        ),
        ("{% set s = 'a' * 10 ** 7 %}{% for _ in range(99) %}{% set t = s|upper %}{% endfor %}", "characters in all"),
        ("{{ 'a' * 2 ** 21 }}" + tiny.CHATML, "writes over 1,048,576 characters"),
        pytest.param(" " * 2**20 + tiny.CHATML, "over 1,048,576 characters long", id="long"),
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", "nested too deeply", id="deep"),
    ],
)
def test_a_broken_or_endless_template_gets_a_quick_refusal(source, message):
    encoder, start = encoder_for(source), time.process_time()
    with pytest.raises(UserError, match=message):
        encoder.prompt("why")
    assert time.process_time() - start < 10


def test_a_template_with_few_but_slow_steps_runs_out_of_time(monkeypatch):
    monkeypatch.setattr("tunecli.data.tokenize.sandbox.MAX_SECONDS", 0.1)
    source = "{% set s = 'a' * 10 ** 7 %}{% for _ in range(99999) %}{{ 'ab' in s }}{% endfor %}"
    with pytest.raises(UserError, match="seconds for one conversation"):
        encoder_for(source).prompt("why")


def test_a_long_conversation_is_not_held_against_the_template():
    assert "a" * 2**21 in encoder_for(tiny.CHATML).chat.template.render(chat("a" * 2**21).messages)

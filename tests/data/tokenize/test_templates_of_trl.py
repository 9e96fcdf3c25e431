"""Every template that TRL ships, with transformers' own rendering as the oracle."""

import copy
import functools
import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.rows import BadRow, Conversation
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.tasks.generate.questions import PromptEndings

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
CONTROL = re.compile(
    r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|tool_call|tool_response|assistant|user|s|sop)>"  # noqa: RUF001
    r"|\[/?[A-Z_]{4,}\]"
)
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]  # some templates spell these from the role's name
TOKENIZER = tiny.make_tokenizer()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Sun or rain", "parameters": ARGUMENTS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
SYSTEM, FIRST, SECOND = turn("system", "Rule zero."), turn("user", "Query one?"), turn("user", "Query two?")
ONE, TWO = turn("assistant", "Reply one."), turn("assistant", "Reply two.")
RESULT = turn("tool", "Result sunny", name="forecast", tool_call_id="abcdefghi")
CONVERSATIONS = {
    "single": [FIRST, ONE],
    "several": [FIRST, ONE, SECOND, TWO],
    "system": [SYSTEM, FIRST, ONE, SECOND, TWO],
    "reasoning": [FIRST, ONE | {"reasoning_content": "Muse one."}, SECOND, TWO | {"reasoning_content": "Muse two."}],
    "inline reasoning": [FIRST, turn("assistant", "<think>\nMuse one.\n</think>\n\nReply one."), SECOND, TWO],
    "tools": [FIRST, turn("assistant", "", tool_calls=[CALL]), RESULT, ONE, SECOND, TWO],
}


class Case:
    def __init__(self, path, special):
        source = path.read_text(encoding="utf-8")
        self.tokenizer = copy.deepcopy(TOKENIZER)
        self.control = sorted({*CONTROL.findall(source), *ROLE_TOKENS, "<s>", "</s>"})
        self.tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token in self.control])
        self.tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        self.tokenizer.chat_template = source
        self.saved = copy.copy(self.tokenizer)  # as a run has it
        self.encoder = ChatEncoder(self.saved, DataSettings(train="-"), [self.tokenizer.eos_token_id], date.today())
        self.wants_parts = "Query one" not in (self.try_rendering([FIRST, ONE]) or "")

    @functools.cached_property
    def endings(self):
        return PromptEndings(self.encoder)

    def try_rendering(self, messages, tools=None, prompt=False, tokenizer=None):
        # Some templates read this name instead. transformers 5.27 fills it in itself, and 5.17 doesn't.
        messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
        if getattr(self, "wants_parts", False):
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            return (tokenizer or self.tokenizer).apply_chat_template(
                messages, tools, add_generation_prompt=prompt, tokenize=False
            )
        except Exception:
            return None

    def answers(self, sequences):
        """Each trained span: the ids before it, their text, and its text."""
        decode = self.tokenizer.decode
        return [
            (each.ids[: span.start].tolist(), decode(each.ids[: span.start]), decode(each.ids[span]))
            for each in sequences
            for span in each.spans()
        ]

    def check_conversation(self, name):
        messages, tools = CONVERSATIONS[name], TOOLS if name == "tools" else None
        trained = tuple(index for index, each in enumerate(messages) if each["role"] == "assistant")
        whole, notes = self.try_rendering(messages, tools), set()
        try:
            sequences = self.encoder.vocabulary.tokenize(
                self.encoder.passages(Conversation(messages, trained, tools), notes)
            )
        except BadRow as error:
            assert name == "tools", error
            assert not (whole and all(text in whole for text in ("Sun or rain", "Oslo", "Result sunny"))), error
            return
        for each in sequences:
            assert each.ids.tolist() == self.tokenizer.encode(self.tokenizer.decode(each.ids))
        if name == "system" and "Rule zero." not in (self.try_rendering(messages[:2], prompt=True) or ""):
            assert any("no system role" in note for note in notes)
            messages, trained = [turn("user", "Rule zero.\n\nQuery one?"), *messages[2:]], (1, 3)
        for index, (ids, context, answer) in zip(trained, self.answers(sequences), strict=True):
            self.check_answer(messages[: index + 1], tools, context, answer, notes)
            if name != "inline reasoning" or "Muse" not in str(messages[index]) or "Muse" in answer:
                self.check_prompt(messages[:index], tools, ids, answer)

    def check_prompt(self, messages, tools, context, answer):
        """It has all the untrained tokens, then at most markup, and transformers writes it from the saved template."""
        self.encoder.set_prompt(reasoning=self.endings.reasoning_after(context) is not False and "Muse" in answer)
        prompt = self.encoder.prompt(messages, tools=tools).ids.tolist()
        more = self.tokenizer.decode(prompt[len(context) :])
        assert prompt[: len(context)] == context and answer.startswith(more)
        assert not more or (more.split() in (["</think>"], ["<think>", "</think>"]) and "Muse" not in answer)
        assert self.tokenizer.encode(self.try_rendering(messages, tools, True, self.saved)) == prompt

    def check_answer(self, messages, tools, context, answer, notes):
        *earlier, last = messages
        prompt, full = self.try_rendering(earlier, tools, prompt=True), self.try_rendering(messages, tools)
        stop = self.tokenizer.convert_ids_to_tokens(self.tokenizer.encode(answer)[-1])
        assert stop in self.control and answer.endswith(stop)
        assert re.findall(r"Reply \w+|Oslo", answer) == re.findall(r"Reply \w+|Oslo", str(last))
        assert not re.search("Query|Rule zero|Result sunny", answer)
        assert all(each["content"] in context for each in earlier if each["role"] != "assistant")
        if thought := re.search(r"Muse \w+", str(last)):
            assert (thought[0] in answer) == (thought[0] in full)
            assert thought[0] in answer or any("drops the answer's reasoning" in note for note in notes)
        if full.startswith(prompt):
            assert context.rstrip() == prompt.rstrip()
        else:
            assert prompt.startswith(context)
        # Where answering changes the context, as when the system prompt moves on, only the answer's text can be met.
        text = (context + answer).removesuffix(stop).rstrip()
        assert full.startswith(text) if full.startswith(context) else answer.removesuffix(stop).strip() in full

    def check_pair(self):
        sides = [[FIRST, ONE | {"reasoning_content": "Muse one."}], [FIRST, TWO]]
        passages = self.encoder.final_answers([Conversation(side, (1,)) for side in sides], set())
        chosen, rejected = self.answers(self.encoder.vocabulary.tokenize(passages))
        assert chosen[1].rstrip() == rejected[1].rstrip()
        for side, (_, context, answer) in zip(sides, (chosen, rejected), strict=True):
            full = self.try_rendering(side)
            assert "Query" in context and side[1]["content"] in answer
            assert full.startswith(context + answer) or (context + answer).startswith(full.rstrip())

    def check_typed_control_tokens(self):
        def control_ids(text):
            passages = self.encoder.passages(Conversation([turn("user", text), ONE], (1,)), set())
            (sequence,) = self.encoder.vocabulary.tokenize(passages)
            assert text in self.tokenizer.decode(sequence.ids)
            return [number for number in sequence.ids.tolist() if number in added]

        added = self.tokenizer.added_tokens_decoder
        plain = control_ids("Query one?")
        assert control_ids(f"Query {self.tokenizer.decode(plain)} one?") == plain


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_answer_is_trained_once_in_the_context_it_has_at_inference(path):
    # Many templates have a near twin, so each kind meets tokens that are marked special and tokens that aren't.
    case = Case(path, special=not path.stem.endswith("_training"))
    for name in CONVERSATIONS:
        case.check_conversation(name)
    case.check_pair()
    case.check_typed_control_tokens()

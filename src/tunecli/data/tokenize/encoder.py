"""Encodes records as token sequences, in the model's own prompt format."""

import copy
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any, Self

import numpy as np

from tunecli.config.schema import DataSettings
from tunecli.data.examples import InputSequence, Tokens, TokenSequence
from tunecli.data.layouts.pictures import BARE_MARK, MARK, TYPED_MARKER, has_marks, map_inputs, texts_of
from tunecli.data.row_kind import RowEncoder
from tunecli.data.rows import BadRow, Completion, Conversation, Document, Message, Sample
from tunecli.data.tokenize.catalog import PictureCatalog, PictureFile
from tunecli.data.tokenize.chat import ChatRenderer
from tunecli.data.tokenize.responses import ResponseParser
from tunecli.data.tokenize.saved_template import TRIAL_ANSWER, for_training, with_trained_prompt, with_variables
from tunecli.data.tokenize.template import ChatTemplate
from tunecli.data.tokenize.vocabulary import Passage, Vocabulary, any_of
from tunecli.errors import UserError, suggest

TRANSCRIBED = "the model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'"
_TEXT_ONLY = (
    "it has a picture, and the model takes only text; choose a vision model, or leave a column of pictures out with "
    "`images: none` in data.columns"
)


class ChatEncoder(RowEncoder):
    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        stop_ids: Collection[int],
        today: date,
        added: Collection[str] = (),
        pictures: PictureCatalog | None = None,
    ) -> None:
        """`stop_ids` are the tokens that the base model already stops at; `added` is `model.add_tokens`."""
        self.vocabulary = Vocabulary(tokenizer)
        self.system, self.pictures = settings.system, pictures
        if settings.chat is True and not tokenizer.chat_template:
            raise UserError("data.chat is true, but the model has no chat template. Set model.chat_template.")
        self.wraps_prompts = bool(tokenizer.chat_template) and settings.chat is not False
        self._tokenizer = tokenizer
        self._template_source = tokenizer.chat_template and for_training(tokenizer.chat_template)
        self.variables: dict[str, Any] = {}
        self._stops = sorted(token for token, number in self.vocabulary.added.items() if number in stop_ids)
        self._today = today
        self._added = sorted(added)
        self._special = any_of(self.vocabulary.special.difference(added) | {*self._stops})
        # Typed in a row, the placeholder would be taken for a part of a picture.
        placeholder = pictures.token_id if pictures and pictures.fingerprint else None
        self._reserved = [token for token, number in self.vocabulary.added.items() if number == placeholder]
        self.vocabulary.protect([*self._stops, *self._reserved])
        self._chat: ChatRenderer | None = None

    @property
    def chat(self) -> ChatRenderer:
        """Returns the renderer, built on first use so that a template can't hinder data that doesn't need it."""
        if self._chat is None:
            template = ChatTemplate(self._template_source, self.vocabulary, self._stops, self._today)
            self._chat = ChatRenderer(template, self._added, self._reserved)
            if self._tokenizer.chat_template != self._template_source:
                self._chat.prompt_template = template.with_source(self._tokenizer.chat_template)
        return self._chat

    @property
    def has_usable_template(self) -> bool:
        with suppress(UserError):
            return bool(self._template_source and self.chat)
        return False

    @property
    def end_of_turn_ids(self) -> list[int]:
        """Returns the token that ends an answer in the template, if that is in use and has one."""
        stop = self.chat.template.turn_end.stop if self.wraps_prompts else None
        return [number for token, number in self.vocabulary.added.items() if token == stop]

    @property
    def saved_template(self) -> Any:
        return self._tokenizer.chat_template

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.chat if self.has_usable_template else None)

    def set_variables(self, variables: Mapping[str, Any]) -> None:
        """Makes `model.chat_template_kwargs` the defaults of the tokenizer's template, which is what gets saved."""
        if not self._template_source:
            raise UserError("there is no chat template to read it. Set model.chat_template, or remove it.")
        template = self.chat.template
        for name in variables:
            if name in template.reserved_names:
                raise UserError(f"'{name}' is reserved: every chat template is given it. Remove it.")
            if name not in template.variables:
                advice = suggest(name, template.variables) if template.variables else "It has no settings; remove it."
                raise UserError(f"the chat template never reads '{name}'. {advice}")
        self.variables = dict(variables)
        if (source := with_variables(self._template_source, variables)) != self._template_source:
            self._template_source = self._tokenizer.chat_template = source
            self._chat = None

    def set_prompt(self, *, reasoning: bool) -> None:
        """Makes the tokenizer's template prompt for an answer as training did, with reasoning or without."""
        source = with_trained_prompt(self.chat, self._template_source, reasoning=reasoning)
        if source != self._tokenizer.chat_template:
            self._tokenizer.chat_template, self.chat.prompt_template = source, self.chat.template.with_source(source)

    def fingerprint(self) -> str:
        template = json.dumps(self._template_source)
        today = str(self._today) if "strftime_now" in template else None
        settings = [
            template,
            today,
            self.system,
            self.wraps_prompts,
            self._stops,
            self._added,
            self.vocabulary.named_tokens,
            self.pictures and self.pictures.fingerprint,
        ]
        return hashlib.sha256((self.vocabulary.definition + json.dumps(settings, default=str)).encode()).hexdigest()

    def with_system(self, system: str | None) -> Self:
        changed = copy.copy(self)
        changed.system = system or None
        return changed

    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        if passages and passages[0].is_prompt:
            return [InputSequence(each.ids, np.ones(len(each), np.bool_)) for each in map(self._context, passages)]
        return list(map(self._with_picture_ids, passages, self.vocabulary.tokenize(passages)))

    def _context(self, passage: Passage) -> TokenSequence:
        return self._with_picture_ids(passage, self.vocabulary.tokenize_context(passage))

    def shorten(self, passage: Passage, sequence: TokenSequence, limit: int) -> TokenSequence:
        cut = sequence.truncated(limit)
        # No answer has a picture in it, so a sequence that ends with an answer has only whole ones.
        return cut.truncated(cut.spans()[-1].stop) if passage.pictures and cut.trained.any() else cut

    def decode(self, sequence: TokenSequence) -> str:
        """Returns the text, in which a run of picture tokens is written once, with its length."""
        if not self.pictures or sequence.ids.min(initial=0) >= 0:
            return self.vocabulary.decode(sequence.ids)
        text = self.vocabulary.decode(self.pictures.with_placeholders(sequence.ids))
        token = self.vocabulary.decode([self.pictures.token_id])
        return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda run: f"{token}*{len(run[0]) // len(token)}", text)

    def with_markers(self, ids: Tokens) -> str:
        """Returns the text of the tokens, with one marker for each picture and what the template frames it with."""
        assert self.pictures
        text = self.vocabulary.decode(self.pictures.with_placeholders(ids))
        text = self.pictures.abridged(text, self.pictures.find(ids))
        turn = {"role": "user", "content": f"{TRIAL_ANSWER}{BARE_MARK}{TRIAL_ANSWER}"}
        pieces = self.chat.template.try_render([turn]).split(TRIAL_ANSWER) if self.wraps_prompts else []
        frame = pieces[1].replace(self.pictures.processor.marker, TYPED_MARKER) if len(pieces) == 3 else ""
        return text.replace(frame.strip(), TYPED_MARKER) if TYPED_MARKER in frame else text

    def passages(self, sample: Sample, notes: set[str]) -> list[Passage]:
        sample, pictures = self._take_pictures(sample)
        return self._with_pictures(self._text_passages(sample, notes), pictures)

    def _take_pictures(self, sample: Sample) -> tuple[Sample, list[PictureFile]]:
        """Opens the pictures that come before the sample's last trained answer, and leaves their marks bare."""
        if isinstance(sample, Document) or not has_marks(sample):
            return sample, []
        if not (catalog := self.pictures):
            raise BadRow(_TEXT_ONLY)
        if isinstance(sample, Conversation):
            sample = replace(sample, messages=sample.messages[: sample.trained[-1] + 1])
        pictures = [catalog.add(source) for text in texts_of(sample) for source in MARK.findall(text)]
        return map_inputs(sample, lambda text: MARK.sub(BARE_MARK, text)), pictures

    def _with_pictures(self, passages: list[Passage], pictures: list[PictureFile]) -> list[Passage]:
        if not (self.pictures and (pictures or self.pictures.fingerprint)):
            return passages
        if self.vocabulary.lacks_opening(passages[0].text):  # a processor adds the BOS that its template leaves out
            passages = [replace(passage, templated=False, repeats=False) for passage in passages]
        if not pictures:
            return passages
        passages = [self.pictures.expanded(passage, pictures) for passage in passages]
        if len(passages[-1].pictures) < len(pictures):
            raise BadRow("the chat template leaves out a picture; set model.chat_template to one that has them")
        return passages

    def _with_picture_ids(self, passage: Passage, sequence: TokenSequence) -> TokenSequence:
        return self.pictures.with_ids(sequence, passage.pictures) if self.pictures and passage.pictures else sequence

    def _text_passages(self, sample: Sample, notes: set[str]) -> list[Passage]:
        if isinstance(sample, Document):
            return [self._plain("", sample.text)]
        if isinstance(sample, Completion):
            if sample.raw or not self.wraps_prompts:
                system = sample.system or self.system
                return [self._plain(f"{system}\n\n{sample.prompt}" if system else sample.prompt, sample.answer)]
            messages = [{"role": "user", "content": sample.prompt}, {"role": "assistant", "content": sample.answer}]
            sample = _with_system(Conversation(messages, (1,)), sample.system)
        if not self._template_source:
            notes.add(TRANSCRIBED)
            if any(turn.get("reasoning_content") for turn in sample.messages):
                notes.add("the model has no chat template, so reasoning_content is left out")
            return [self._transcript(_with_system(sample, self.system))]
        return self.chat.passages(_with_system(sample, self.system), notes)

    def final_answers(self, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        """Returns one passage for each side, of which only the final answer is trained."""
        samples = [
            replace(each, trained=each.trained[-1:]) if isinstance(each, Conversation) else each for each in samples
        ]
        sides = [self.passages(sample, notes)[-1] for sample in samples]
        contexts = [each.messages[: each.trained[0]] if isinstance(each, Conversation) else None for each in samples]
        start = min(side.spans[0][0] for side in sides)
        # A header may depend on the answer, as when only one side has reasoning. Both are scored from one place.
        is_one_prompt = contexts[0] is not None and all(context == contexts[0] for context in contexts)
        if is_one_prompt and len({side.text[:start] for side in sides}) == 1:
            return [replace(side, spans=[(start, side.spans[0][1])]) for side in sides]
        return sides

    def prompt(
        self, prompt: str | list[Message], *, system: str | None = None, tools: list[dict[str, Any]] | None = None
    ) -> TokenSequence:
        """Returns the tokens to generate from, for an answer to this text or to these turns.

        `system` goes before `data.system`, and a system turn before both.
        """
        try:
            sequence = self._context(self.prompt_passage(prompt, system, tools, set()))
        except BadRow as error:
            raise UserError(f"The prompt can't be used: {error}.") from None
        if not len(sequence):
            raise UserError("The prompt is empty, so the model has nothing to continue.")
        return sequence

    def prompt_passage(
        self, prompt: str | list[Message], system: str | None, tools: list[dict[str, Any]] | None, notes: set[str]
    ) -> Passage:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        answered = Conversation([*turns, {"role": "assistant", "content": TRIAL_ANSWER}], (len(turns),), tools)
        answered = _with_system(answered, system or self.system)
        is_plain = isinstance(prompt, str) and not tools and not self.wraps_prompts
        sample, pictures = self._take_pictures(Completion(str(prompt), TRIAL_ANSWER, system) if is_plain else answered)
        # Rendering an answer too checks that nothing of the prompt is left out.
        passage = self._text_passages(sample, found := set[str]())[-1]
        notes |= found & {TRANSCRIBED}  # the others may be about that answer
        if passage.templated and isinstance(sample, Conversation):
            text = self.chat.prompt(sample.messages[:-1], tools).text
            passage = Passage(text + TRIAL_ANSWER, [(len(text), len(text + TRIAL_ANSWER))])
        return replace(self._with_pictures([passage], pictures)[0], is_prompt=True)

    @property
    def _eos(self) -> str:
        if not self.vocabulary.eos:
            raise UserError("The tokenizer has no EOS token to end an answer with. Set model.tokenizer.")
        return self.vocabulary.eos

    def _plain(self, prompt: str, answer: str) -> Passage:
        if self._reserved:
            prompt, answer = (self.vocabulary.escape(text, any_of(self._reserved)) for text in (prompt, answer))
        text = prompt + answer.removesuffix(self._eos) + self._eos
        return Passage(text, [(len(prompt), len(text))], templated=False)

    def _transcript(self, conversation: Conversation) -> Passage:
        if conversation.tools or any("tool_calls" in turn for turn in conversation.messages):
            raise BadRow("it has tools, and the model has no chat template; set model.chat_template")
        text, spans = "", []
        for index, turn in enumerate(conversation.messages[: conversation.trained[-1] + 1]):
            text += ("\n\n" if index else "") + f"{turn['role'].title()}:"
            start = len(text)
            content = self.vocabulary.escape(turn["content"], self._special)
            text += f" {content}" + (self._eos if turn["role"] == "assistant" else "")
            if index in conversation.trained:
                spans.append((start, len(text)))
        return Passage(text, spans, templated=False)


def _with_system(conversation: Conversation, system: str | None) -> Conversation:
    if not system or conversation.messages[0]["role"] == "system":
        return conversation
    messages = [{"role": "system", "content": system}, *conversation.messages]
    return Conversation(messages, tuple(turn + 1 for turn in conversation.trained), conversation.tools)

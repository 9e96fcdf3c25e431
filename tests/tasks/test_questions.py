from datetime import date

import pytest

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.cache import load_tokens
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.events import Events
from tunecli.tasks.generate.questions import PromptMarkup, closed_labels, find_question, shared_system
from tunecli.tasks.registry import find_row_kind

WITH_DEFAULT = (
    "{% if messages[0]['role'] != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + tiny.CHATML
)
NO_SYSTEM_ROLE = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHATML
SYSTEM = "Sort these.\n\nSay yes or no."


@pytest.fixture
def read(tmp_path):
    def read(rows, template=tiny.CHATML, kind="answers", **keys):
        settings = DataSettings(train=[str(tiny.write_rows(tmp_path / "rows.jsonl", rows))], **keys)
        encoder = ChatEncoder(tiny.make_tokenizer(template), settings, [2], date.today())
        return ExampleSet.whole(load_tokens(settings.train, encoder, settings, find_row_kind(kind), Events())), encoder

    return read


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def test_the_question_is_the_last_answer_that_is_whole(read):
    rows = [chat("why", "red", "how", "green"), chat("why", "red", "how", "big " * 50), chat("why", "big " * 50)]
    examples, encoder = read(rows, max_length=40)
    first, second, third = (find_question(examples, index, first_only=False) for index in range(3))
    assert first.prompt.tolist() == encoder.prompt(rows[0]["messages"][:3]).ids.tolist()
    assert second.prompt.tolist() == encoder.prompt("why").ids.tolist()
    assert [encoder.vocabulary.decode(each.answer) for each in (first, second)] == ["green", "red"]
    assert third is None


def test_of_pairs_the_chosen_answers_are_the_labels(read):
    rows = [{"prompt": str(index), "chosen": ["yes", "no"][index % 2], "rejected": "why"} for index in range(8)]
    examples, encoder = read(rows, kind="pairs")
    assert closed_labels(examples, encoder) == ["no", "yes"]


@pytest.mark.parametrize("template", [tiny.CHATML, WITH_DEFAULT, NO_SYSTEM_ROLE, None])
def test_a_system_prompt_is_found_only_if_all_rows_have_it(read, template):
    def found(*systems):
        rows = [chat(text, "yes", system=system) for text, system in zip(["the cat", "a dog"], systems, strict=True)]
        return shared_system(*read(rows, template))

    assert found(SYSTEM, SYSTEM) == SYSTEM
    assert [found(None, None), found(SYSTEM, None), found("Be brief.", "Be bold.")] == [None] * 3


@pytest.mark.parametrize("template", [tiny.CHATML, WITH_DEFAULT])
@pytest.mark.parametrize("system", [None, SYSTEM])
def test_the_input_is_shown_without_markup(read, template, system):
    examples, encoder = read([chat("why", "yes")], template)
    prompt = encoder.vocabulary.decode(encoder.prompt("the cat\n\nsees", system=system).ids)
    assert PromptMarkup.of(examples, encoder).split(prompt) == (system, "the cat\n\nsees")

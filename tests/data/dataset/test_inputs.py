"""Files as people save them, from the folder that TUNECLI_TEST_DATA names."""

import os
from datetime import date
from pathlib import Path

import pytest

import tunecli
from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.cache import load_tokens
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.events import Events
from tunecli.tasks.generate.rows import ANSWERS

INPUTS = Path(os.environ.get("TUNECLI_TEST_DATA", "")) / "inputs"
pytestmark = pytest.mark.skipif(not (INPUTS / "same").is_dir(), reason="TUNECLI_TEST_DATA is not set")


def test_every_form_gives_the_same_tokens():
    tokenizer, tokens = tiny.make_tokenizer(), {}
    for path in (INPUTS / "same").iterdir():
        settings = DataSettings(train=str(path))
        encoder = ChatEncoder(tokenizer, settings, [tokenizer.eos_token_id], date.today())
        store = load_tokens(settings.train, encoder, settings, ANSWERS, Events([]))
        assert len(store.rows) == 5
        tokens[path.name] = store.report.fingerprint
    assert tokens == dict.fromkeys(tokens, tokens["clean.jsonl"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken-line.jsonl", ["line 3", "data.bad_rows: skip"]),
        ("null-answer.jsonl", ["line 4", "completion"]),
        ("unknown-role.jsonl", ["line 2", "asistant", "assistant"]),
        ("unclear-columns.csv", ["alpha", "beta", "gamma", "data.columns"]),
        ("empty.jsonl", ["no rows"]),
        ("lfs-pointer.jsonl", ["Git LFS"]),
    ],
)
def test_a_faulty_file_is_refused_before_anything_is_written(make_config, name, words):
    config = make_config(data__train=str(INPUTS / "refused" / name))
    with pytest.raises(tunecli.UserError) as caught:
        tunecli.train(config, quiet=True)
    assert [word for word in (name, *words) if word not in str(caught.value)] == []
    assert not Path(config["output"]).exists()

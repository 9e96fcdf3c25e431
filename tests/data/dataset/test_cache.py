import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from tests import tiny
from tunecli import UserError
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.cache import cache_folder, load_tokens
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.events import Events
from tunecli.tasks.generate.rows import ANSWERS


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "cache"))
    return tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "the cat", "completion": "yes"}])


class BoundLayout:
    """Acts once, in the middle of a build."""

    def __init__(self, action=lambda: None):
        self.action, self.began = action, False

    def on_progress(self, event):
        if not self.began:
            self.began = True
            self.action()


def build(data, tokenizer, *listeners, **keys):
    settings = DataSettings(train=str(data), **keys)
    encoder = ChatEncoder(tokenizer, settings, [tokenizer.eos_token_id], date(2025, 1, 1))
    return load_tokens(settings.train, encoder, settings, ANSWERS, Events(listeners))


def text(data, tokenizer, *listeners, **keys):
    return tokenizer.decode(build(data, tokenizer, *listeners, **keys).sequences(0)[0].ids)


def test_the_same_content_is_read_once(data, tokenizer):
    first, second = BoundLayout(), BoundLayout()
    before = text(data, tokenizer, first)
    data.touch()
    assert text(data, tokenizer, second, limit=1) == before
    assert (first.began, second.began) == (True, False)


def test_nothing_stale_is_served(data, tokenizer):
    assert "the cat" in text(data, tokenizer)
    times = data.stat()
    data.write_text(data.read_text().replace("cat", "dog"))
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "the dog" in text(data, tokenizer)
    assert "Be brief" in text(data, tokenizer, system="Be brief")
    assert "user: the dog" in text(data, tiny.make_tokenizer(tiny.CHATML.replace("}}\n{{", "}}: {{")))
    larger = tiny.make_tokenizer()
    larger.add_tokens(["the dog"])
    assert larger.convert_tokens_to_ids("the dog") in build(data, larger).sequences(0)[0].ids


def test_a_file_added_to_the_folder_is_seen(data, tokenizer):
    (folder := data.parent / "rows").mkdir()
    for count in (1, 2):
        tiny.write_rows(folder / f"{count}.jsonl", tiny.answer_rows(1, seed=count))
        assert len(build(folder, tokenizer).rows) == count


def test_a_file_that_changes_while_it_is_read_is_not_kept(data, tokenizer):
    with pytest.raises(UserError, match="changed while"):
        build(data, tokenizer, BoundLayout(lambda: tiny.write_rows(data, tiny.answer_rows(2))))
    assert not [path for path in cache_folder().iterdir() if path.is_dir()]


def test_guesses_are_told_on_every_run(data, tokenizer):
    data.write_bytes("prompt,completion\ncafé,oui\n".encode("cp1252"))
    for notices in (tiny.Notices(), tiny.Notices()):
        assert "café" in text(data, tokenizer, notices)
        assert notices.mention("cp1252")


def test_a_second_builder_waits_and_reads_nothing(data, tokenizer):
    waiting, second, started = multiprocessing.Event(), BoundLayout(), []
    second.on_notice = lambda event: waiting.set()
    with ThreadPoolExecutor() as pool:

        def start_second():
            started.append(pool.submit(text, data, tiny.make_tokenizer(), second))
            assert waiting.wait(30)

        assert text(data, tokenizer, BoundLayout(start_second)) == started[0].result()
    assert not second.began


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("then", [{}, {"system": "Other settings"}])
def test_a_killed_build_leaves_nothing_in_the_way(data, tokenizer, then):
    die = BoundLayout(lambda: os.kill(os.getpid(), signal.SIGKILL))
    process = multiprocessing.get_context("fork").Process(target=build, args=(data, tokenizer, die))
    process.start()
    process.join()
    assert list(cache_folder().glob("*.partial"))
    assert "the cat" in text(data, tokenizer, **then)
    assert not list(cache_folder().glob("*.partial"))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"1234")])
def test_a_damaged_store_is_built_again(data, tokenizer, damage):
    before = text(data, tokenizer)
    damage(next(cache_folder().glob("*/ids")))
    assert text(data, tokenizer) == before


def test_an_unusable_cache_folder_is_named(data, tokenizer, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(data))
    with pytest.raises(UserError, match="Set TUNECLI_CACHE"):
        build(data, tokenizer)

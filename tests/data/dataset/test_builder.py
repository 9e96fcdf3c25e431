"""Rows to a token store: what is kept, what is dropped, and what is an error."""

import json
from datetime import date
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.builder import StoreBuilder
from tunecli.data.dataset.splits import load_splits
from tunecli.data.dataset.statistics import store_warnings
from tunecli.data.dataset.store import DataReport, ExampleSet, TokenStore
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.data.tokenize.vocabulary import Passage, Vocabulary, WordCache
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.tasks.generate.rows import ANSWERS
from tunecli.tasks.registry import find_row_kind

TOKENIZER = tiny.make_tokenizer()
GOOD = {"prompt": "why", "completion": "yes"}


@pytest.fixture
def tokenize(tmp_path):
    def run(rows, kind="answers", **keys):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        settings = DataSettings(train=str(path), **keys)
        encoder = ChatEncoder(TOKENIZER, settings, [TOKENIZER.eos_token_id], date(2026, 1, 1))
        StoreBuilder(encoder, settings, find_row_kind(kind), Events([])).write([str(path)], tmp_path)
        return TokenStore(tmp_path, find_row_kind(kind))

    return run


def reasons(store):
    return {problem.line: problem.reason for problem in store.report.dropped}


def test_rows_of_many_batches_keep_their_order_lines_and_tokens(tokenize):
    rows = tiny.answer_rows(1300)
    store = tokenize(rows)
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in rows
    ]
    sequences = [store.sequences(index)[0] for index in range(len(rows))]
    assert [each.ids.tolist() for each in sequences] == TOKENIZER.apply_chat_template(turns)["input_ids"]
    trained = [TOKENIZER.decode(each.ids[each.trained]) for each in sequences]
    assert trained == [row["completion"] + "<|im_end|>" for row in rows]
    assert store.rows["line"].tolist() == list(range(1, 1301))
    assert store.rows["trained"].tolist() == [each.trained.sum() for each in sequences]
    assert store.report.stop_ids == [TOKENIZER.eos_token_id]


PIECES = [" cat", " the", "dog", " ", "  ", "\n", ".", "'s", "12", "é", "中", " a", "<|im_end|>"]
LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize(("pattern", "suits"), [(None, True), (LLAMA_3, True), (r"\n|[^\n]+", False)])
def test_the_memo_of_words_gives_the_tokenizers_own_ids_and_spans(pattern, suits):
    backend = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizers.Sequence(steps), normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|im_end|>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["one of the", *(one + two for one in PIECES[:-3] for two in PIECES[:-3])], trainer)
    assert WordCache(backend).suits() == suits
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend))
    texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)

    @given(st.lists(st.tuples(texts, texts, texts), min_size=8, max_size=8))
    def check(rows):
        passages = [Passage("".join(row), [(len(row[0]), len(row[0] + row[1]))]) for row in rows] * 8
        for passage, sequence in zip(passages, vocabulary.tokenize(passages), strict=True):
            encoding, ((start, stop),) = backend.encode(passage.text), passage.spans
            assert sequence.ids.tolist() == encoding.ids
            assert sequence.trained.tolist()[1:] == [a < stop and b > start for a, b in encoding.offsets[1:]]
            assert vocabulary.tokenize_plainly([passage])[0].trained.tolist() == sequence.trained.tolist()

    check()


def test_a_prompt_that_fills_the_length_is_dropped_and_no_rows_left_is_an_error(tokenize):
    long = {"prompt": "why" + " cat" * 40, "completion": "yes"}
    store = tokenize([GOOD, long, GOOD | {"completion": "no" + " cat" * 40}], max_length=32)
    assert reasons(store) == {2: "the prompt alone fills data.max_length (32)"}
    assert store.rows["tokens"][1] == 32 and store.rows["trained_lost"][1] > 0
    with pytest.raises(UserError, match=r"no rows are left.*\n.*line 1: the prompt alone"):
        tokenize([long], max_length=32)


def test_a_cut_pair_keeps_one_prompt_and_two_different_answers(tokenize):
    tail = " cat" * 100
    rows = [
        {"prompt": "why", "chosen": "yes a cat", "rejected": "no" + tail},
        {"prompt": "why", "chosen": f"a{tail} yes", "rejected": f"a{tail} no"},
        {"prompt": "why" + tail, "chosen": "yes", "rejected": "no"},
    ]
    store = tokenize(rows, "pairs", max_length=32)
    chosen, rejected = store.sequences(0)
    start = chosen.trained.argmax()
    assert start == rejected.trained.argmax() and chosen.ids[:start].tolist() == rejected.ids[:start].tolist()
    assert TOKENIZER.decode(chosen.ids[chosen.trained]) == "yes a cat<|im_end|>" and len(rejected) == 32
    assert "differ only beyond" in reasons(store)[2] and "prompt alone" in reasons(store)[3]


def test_faults_are_listed_together_with_their_lines_or_skipped_and_counted(tokenize):
    rows = [GOOD, "{broken", {"prompt": "why"}, *[GOOD] * 600, {"prompt": "why", "completion": "half \ud83d"}]
    with pytest.raises(UserError, match=r"(?s)rows.jsonl, line 2: .*line 3: .*line 604: .*data.bad_rows: skip"):
        tokenize(rows)
    store = tokenize(rows, bad_rows="skip")
    assert (list(reasons(store)), len(store.rows), store.report.rows) == ([2, 3, 604], 601, 604)


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("limit", [2, 7, 32])
def test_a_split_text_trains_each_of_its_tokens_once(tmp_path, has_bos, limit):
    tokenizer = tiny.make_tokenizer()
    if has_bos:
        bos = ("<|im_start|>", tokenizer.convert_tokens_to_ids("<|im_start|>"))
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", None, [bos])
    texts = [f"{number} a red cat sees the dog" * 9 for number in range(10)]
    source = str(tiny.write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts]))
    settings = DataSettings(train=source, max_length=limit, overlong="split", eval=0.3)
    encoder = ChatEncoder(tokenizer, settings, [tokenizer.eos_token_id], date(2026, 1, 1))
    splits = load_splits(settings, encoder, ANSWERS, 0, Events())
    store, trained = splits.train.store, {}
    for row, line in enumerate(store.rows["line"].tolist()):
        (part,) = store.sequences(row)
        assert len(part) <= limit and not part.trained[0]
        assert part.ids[0] == (
            bos[1] if has_bos else [tokenizer.encode(texts[line - 1])[0], *trained.get(line, [])][-1]
        )
        trained.setdefault(line, []).extend(part.ids[part.trained].tolist())
    assert list(trained.values()) == [[*tokenizer.encode(text)[1:], tokenizer.eos_token_id] for text in texts]
    assert len(splits.held_out) and not set(splits.train.column("line")) & set(splits.held_out.column("line"))


def test_the_warning_of_a_cut_text_points_to_splitting_and_a_prompt_is_never_split(tokenize):
    assert "data.overlong: split" in store_warnings(tokenize([{"text": "a" + " cat" * 40}], max_length=32))[0]
    store = tokenize([GOOD | {"completion": "no" + " cat" * 40}], max_length=32, overlong="split")
    assert len(store.rows) == 1
    assert "Truncated 1 row" in (warning := store_warnings(store)[0]) and "split" not in warning


def test_long_texts_are_tokenised_a_few_at_a_time(tokenize, monkeypatch):
    sizes, plain = [], ChatEncoder.tokenize
    monkeypatch.setattr(ChatEncoder, "tokenize", lambda self, batch: sizes.append(len(batch)) or plain(self, batch))
    monkeypatch.setattr("tunecli.data.dataset.builder._BATCH_CHARACTERS", 10_000, raising=False)
    assert len(tokenize([{"text": "a" + " cat" * 1000}] * 12).rows) == 12
    assert sizes == [3] * 4


def test_labels_match_a_models_whatever_their_spelling():
    store = SimpleNamespace(report=DataReport(labels=["entailment", "Not-Spam", "C", "1", "A", "yes", "YES", "7"]))
    names = ["ENTAILMENT", "not_spam", "C++", "-1", "A-", "yes", "Yes", "LABEL_7"]
    assert ExampleSet(store, []).with_classes(names).classes == (0, 1, None, None, None, 5, None, 7)

"""Code pages: guessed aloud, or named by data.encoding."""

import json

import pytest

import tunecli
from tunecli import UserError
from tunecli.config import load_config
from tunecli.config.schema import DataSettings
from tunecli.data.formats import read_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.rows import Correction, Problem
from tunecli.events import Events
from tunecli.inference.inputs import read_inputs
from tunecli.tasks.generate.rows import PROMPTS

POLISH = "Gdzie jest moja przesyłka?"
TEXTS = {
    "cp1250": POLISH,
    "cp1251": "Где мой заказ?",
    "cp1252": "Où est le café, s'il vous plaît?",
    "cp1253": "Πού είναι η παραγγελία μου;",
    "cp1254": "Siparişim nerede? Teşekkürler, çok sağ olun",
    "cp1255": "איפה ההזמנה שלי בבקשה",
    "cp1256": "أين طلبي من فضلك",
    "cp1257": "Kur yra mano užsakymas? Ačiū, labai lauksiu jūsų",
    "cp850": "Die Größe der Tür ist für Bäcker äußerst wichtig",
    "cp874": "คำสั่งซื้อของฉันอยู่ที่ไหน",
    "cp932": "注文した商品はどこにありますか。",
    "cp949": "제 주문은 어디에 있나요",
    "cp950": "我訂購的商品在哪裡。請盡快回覆",
    "gb18030": "我订购的商品在哪里。",
    "mac_roman": "Où est le café, s'il vous plaît? Très bien",
}


def save(path, text, encoding):
    path.write_bytes(f"prompt\tcompletion\nwhy\tyes\n{text}\tno\n".encode(encoding))
    return str(path)


@pytest.mark.parametrize("encoding", TEXTS)
def test_a_short_text_is_read_right_and_shown_in_a_warning(tmp_path, encoding):
    plain, row = read_rows(save(tmp_path / "a.tsv", TEXTS[encoding], encoding), warn=(heard := []).append)
    assert row.values["prompt"] == TEXTS[encoding]
    assert TEXTS[encoding] in heard[0] and "data.encoding" in heard[0]
    assert (plain.notes, [type(note) for note in row.notes]) == ((), [Correction])


@pytest.mark.parametrize("encoding", ["iso8859_16", "cp500", "utf_16_be", "UTF-16", "utf8"])
def test_a_named_encoding_is_used_without_a_warning(tmp_path, encoding):
    source = save(tmp_path / "a.tsv", text := "Größe à la carte", encoding)
    assert list(read_rows(source, ReadOptions(encoding), (heard := []).append))[1].values["prompt"] == text
    assert heard == []


def test_check_warns_until_the_encoding_is_named(make_config, tmp_path):
    config = make_config(data__train=save(tmp_path / "a.tsv", POLISH, "cp1250"))
    for _ in range(2):  # the second time from the cache
        assert POLISH in tunecli.check(config, quiet=True)["warnings"][0]
    results = [tunecli.check(config, overrides=[f"data.encoding={name}"], quiet=True) for name in ("cp1250", "cp1252")]
    assert [result["warnings"] for result in results] == [[], []]
    assert [POLISH in result["examples"][1]["sequences"][0]["text"] for result in results] == [True, False]


@pytest.mark.parametrize("saved_in", ["iso8859_16", "utf-8", "utf-16"])
def test_a_runs_encoding_holds_for_other_files_unless_they_are_unicode(tmp_path, saved_in):
    source, settings = save(tmp_path / "a.tsv", "Mulțumesc, și ție", saved_in), {"encoding": "iso8859_16"}
    inputs = read_inputs(
        source,
        None,
        DataSettings(train="b.tsv", **settings),
        PROMPTS,
        events := Events(),
    )
    assert (inputs[1].shown["input"], events.warnings) == ("Mulțumesc, și ție", [])


def test_a_code_page_named_for_utf8_is_obeyed_aloud(tmp_path):
    rows = list(read_rows(save(tmp_path / "a.tsv", "café", "utf-8"), ReadOptions("cp1252"), (heard := []).append))
    assert rows[1].values["prompt"] == "cafÃ©"
    assert "looks like utf-8" in heard[0]


@pytest.mark.parametrize(("text", "encoding"), [("déjà vu", "auto"), ("plain", "utf-8")])
def test_a_damaged_byte_costs_its_row_and_names_the_key(tmp_path, text, encoding):
    (path := tmp_path / "a.jsonl").write_bytes(f'{{"text": "{text}"}}\n'.encode() + b'{"text": "a\xffb"}\n')
    sound, damaged = read_rows(str(path), ReadOptions(encoding))
    assert sound.values == {"text": text}
    assert isinstance(damaged, Problem) and "data.encoding" in damaged.reason


@pytest.mark.parametrize("name", ["cp9999", "base64", "undefined", "a\0b"])
def test_what_is_no_text_encoding_is_refused(name):
    with pytest.raises(UserError, match="knows no text encoding"):
        load_config({"model": "a", "data": {"train": "b", "encoding": name}})


def test_a_config_in_a_code_page_is_guessed_aloud_or_read_as_it_says(tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(f"model: a\ndata:\n  train: b\n  system: {POLISH}\n".encode("cp1250"))
    config = load_config(path)
    assert config.data.system == POLISH
    assert POLISH in config.warnings[0] and "data.encoding" in config.warnings[0]
    assert load_config(path, ["data.encoding=cp1250"]).warnings == []
    assert load_config(path, ["data.encoding=cp1252"]).data.system == POLISH.replace("ł", "³")
    assert load_config(path, ["data.encoding=utf-16"]).data.system == POLISH
    path.write_text(json.dumps(config.to_dict(), ensure_ascii=False), encoding="utf-8")
    assert load_config(path).warnings == []


def test_check_shows_the_guess_at_a_configs_encoding(make_config, tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(
        json.dumps(make_config(data__system=POLISH), ensure_ascii=False, indent=1).encode("cp1250")
    )
    (warning,) = tunecli.check(path, quiet=True)["warnings"]
    assert POLISH in warning and "data.encoding" in warning

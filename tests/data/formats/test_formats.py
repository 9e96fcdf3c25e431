import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
import zipfile

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tunecli import UserError
from tunecli.data.formats import json_rows, limits, read_rows
from tunecli.data.rows import Problem, Row

ROWS = [
    {"prompt": "Country?", "completion": "NA"},
    {"prompt": "Agent?", "completion": "007"},
    {"prompt": "null", "completion": "1.10"},
    {"prompt": "Où, ça; là?", "completion": 'À côté; "oui".\n\n€2'},
]
A, B = {"prompt": "a", "completion": "1"}, {"prompt": "b", "completion": "2"}
LINE_A, LINE_B = json.dumps(A), json.dumps(B)
reusing_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def save(tmp_path):
    def save(content, name="rows.dat"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def values(source):
    return [row.values if isinstance(row, Row) else row for row in read_rows(source)]


def remarks(source):
    list(read_rows(source, warn=(heard := []).append))
    return heard


def by_line(source):
    return {row.line: row.values if isinstance(row, Row) else row.reason for row in read_rows(source)}


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, grid in sheets.items():
        sheet = book.create_sheet(title)
        for cells in grid:
            sheet.append(cells)
        for cell in (cell for cells in sheet.iter_rows() for cell in cells if cell.data_type == "f"):
            cell.data_type = "s"
    return written(book.save)


def as_arrow(rows, new=pa.ipc.new_stream):
    table = pa.Table.from_pylist(rows)
    with new(stream := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def zipped(**members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


TEXT_FORMS = {
    "lines": as_lines,
    "array": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "minified": json.dumps,
    "wrapped": lambda rows: json.dumps({"version": 1, "tags": ["x"], "data": rows}, indent=1),
    "wrapped twice": lambda rows: json.dumps({"data": {"pairs": rows}}),
    "concatenated": lambda rows: "".join(json.dumps(row, indent=1) for row in rows),
    "fenced": lambda rows: f"```json\n{as_lines(rows)}```\n",
    "lists": lambda rows: json.dumps(pd.DataFrame(rows).to_dict("list")),
    **{
        f"pandas {orient}": lambda rows, orient=orient: pd.DataFrame(rows).to_json(orient=orient)
        for orient in ("columns", "index", "split")
    },
    "csv": as_csv,
    "quoted": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "semicolons": lambda rows: "sep=;\n" + as_csv(rows, delimiter=";"),
    "tabs": lambda rows: as_csv(rows, delimiter="\t"),
    "titled": lambda rows: "Answers; March\nExported,today\n\n" + as_csv(rows) + ",\n\n",
    "indexed": lambda rows: pd.DataFrame(rows).to_csv(),
}
BINARY_FORMS = {
    "parquet": lambda rows: written(lambda stream: pq.write_table(pa.Table.from_pylist(rows), stream)),
    "arrow": as_arrow,
    "feather": lambda rows: as_arrow(rows, pa.ipc.new_file),
    "excel": lambda rows: as_workbook(Rows=[["Title"], [], list(rows[0]), *([*map(row.get, rows[0])] for row in rows)]),
    "gzip": lambda rows: gzip.compress(as_csv(rows).encode("utf-16")),
    "bzip2": lambda rows: bz2.compress(as_lines(rows).encode()),
    "xz": lambda rows: lzma.compress(as_lines(rows).encode()),
    "zstd": lambda rows: pa.compress(as_lines(rows).encode(), "zstd", asbytes=True),
    "zip": lambda rows: zipped(rows=as_lines(rows)),
}
characters = st.sampled_from('ab \n\t,;|"\\{}[]é€😀') | st.characters(categories=["L", "N", "P", "S"])
cells = st.text(characters, max_size=20)
tables = st.lists(st.fixed_dictionaries({"prompt": cells.map("Q{}".format), "completion": cells}), min_size=1)


@reusing_files
@given(tables, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]), st.sampled_from("\n\r "))
def test_the_same_rows_read_the_same_in_every_container(save, rows, encoding, ending):
    for name, form in TEXT_FORMS.items():
        text = form(rows).replace("\n", ending.replace(" ", "\r\n"))
        assert values(save(text.encode(encoding), "rows.csv")) == rows, name
    for name, form in BINARY_FORMS.items():
        assert values(save(form(rows), "rows.csv")) == rows, name


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt", "rows.xlsx", "rows"])
def test_content_decides_over_the_name_and_cells_stay_strings(save, name):
    for form, write in TEXT_FORMS.items():
        assert values(save(write(ROWS).encode("cp1252"), name)) == ROWS, form
    for form, write in BINARY_FORMS.items():
        assert values(save(write(ROWS), name)) == ROWS, form


@settings(reusing_files, max_examples=400)
@given(st.data(), st.sampled_from(["a.jsonl", "a.csv", "a.txt", "a.md"]))
def test_any_bytes_give_rows_or_a_refusal(save, data, name):
    content = bytearray(data.draw(st.sampled_from([b"", *SOUND_FILES])))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.sampled_from([0, 1, 4, 10_000]))] = data.draw(st.binary(max_size=30))
    try:
        rows = list(read_rows(save(bytes(content), name)))
    except UserError as error:
        assert name in str(error)
    else:
        assert rows
        json.dumps([row.values for row in rows if isinstance(row, Row)], ensure_ascii=False, default=repr).encode()


SOUND_FILES = [form(ROWS).encode() for form in TEXT_FORMS.values()] + [form(ROWS) for form in BINARY_FORMS.values()]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "It’s 5 € – naïve"),  # noqa: RUF001
        ("cp1252", "Die Größe der Tür ist für Bäcker äußerst wichtig, wie schön. Grüße aus Köln, München und Zürich."),
        ("cp1250", "Gdzie jest mój zamówiony towar? Proszę o szybką odpowiedź, bo już długo czekam na przesyłkę."),
        ("cp1251", "Где находится мой заказ? Пожалуйста, ответьте как можно скорее, я жду уже неделю."),
        ("cp932", "注文した商品はどこにありますか。できるだけ早く返事をください。もう一週間待っています。"),
        ("gbk", "我订购的商品在哪里。请尽快回复我们的问题。我已经等了一个星期了。"),
    ],
)
def test_windows_encodings_are_found_and_mentioned(save, encoding, text):
    rows = [A] * 20_000 + [{"prompt": "x", "completion": text}]
    source = save(as_csv(rows).encode(encoding))
    assert values(source)[-1] == rows[-1]
    assert "not UTF-8" in remarks(source)[0]


def test_a_bad_byte_in_utf8_costs_only_its_row(save):
    source = save('{"text": "déjà"}\n'.encode() + b'{"text": "\xff"}\n{"text": "\\ud83d"}\n{"text": "\\ud83d\\ude00"}')
    assert by_line(source) == {
        1: {"text": "déjà"},
        2: limits.NOT_TEXT,
        3: "it has half of an escaped character, such as an emoji cut in two",
        4: {"text": "😀"},
    }


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (f"\n{LINE_A}\n \n\ufeff{LINE_B},\n", [2, 4]),
        (json.dumps([A, B], indent=2), [2, 6]),
        (json.dumps({"data": [A, B]}, indent=2), [3, 7]),
        (json.dumps([A, B]), [1, 2]),
        ('prompt,completion,\n\na,1,"x\ny"\nprompt,completion,\n---,---\nb,2', [3, 7]),
        (as_workbook(S=[[], [None, "prompt", "completion"], [0, "a", 1], [], [1, "b", 2.0]]), [3, 5]),
    ],
    ids=range(6),
)
def test_rows_know_their_lines(save, content, lines):
    found = by_line(save(content, "rows.csv"))
    assert list(found) == lines
    assert [row["completion"] for row in found.values()] == ["1", "2"]


@pytest.mark.parametrize("broken", ['{"a": "cut', '{"a": "b"', '{"a": [', "{'a': 1}", "oops", "7", '{"a": 1,}'])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_broken_line_costs_only_itself(save, broken, place):
    lines = [LINE_A, LINE_B]
    lines.insert(place, broken)
    rows = list(read_rows(save("\n".join(lines) + "\n", "rows.jsonl")))
    assert [row.line for row in rows if isinstance(row, Problem)] == [place + 1]
    assert [row.values for row in rows if isinstance(row, Row)] == [A, B]


def test_faults_in_an_array(save):
    text = json.dumps([A, {"prompt": "x", "completion": 0}, B], indent=2)
    assert by_line(save(text.replace("0", "zero"))) == {2: A, 8: "this is not valid JSON (Expecting value)", 10: B}
    assert "cut short" in values(save(text[:-1]))[-1].reason


@pytest.mark.parametrize("window", [40, 41, 97])
def test_the_window_may_end_anywhere(save, monkeypatch, window):
    monkeypatch.setattr(json_rows, "_WINDOW", window)
    rows = [{"text": "é\\" * n, "score": -1.5e-7 * n, "more": [True, None]} for n in range(60)]
    assert by_line(save(json.dumps(rows, indent=1))) == {2 + 8 * n: row for n, row in enumerate(rows)}


TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    "row",
    [{"messages": TURNS}, {"messages": TURNS, "tools": [{"name": "f"}]}, {"question": "q", "sources": [{"a": 1}]}, A],
)
def test_a_lone_row_is_not_taken_for_a_wrapper(save, row):
    assert values(save(json.dumps(row, indent=1))) == [row]


def test_bare_conversations_and_texts(save):
    assert values(save(as_lines([TURNS] * 2))) == values(save(json.dumps([TURNS] * 2))) == [{"messages": TURNS}] * 2
    assert values(save('["a", "b"]')) == [{"text": "a"}, {"text": "b"}]


def test_splits_in_one_object(save):
    source = save(json.dumps({"test": [B], "train": [A]}))
    assert (values(source), values(source + "@test")) == ([A], [B])
    assert "@test" in remarks(source)[0]


def test_json_rows_keep_their_own_types(save):
    rows = [{"arguments": {"n": 1}}, {"arguments": {"n": "one", "unit": None}}, {"arguments": {"x": [1.5]}}]
    assert values(save(as_lines(rows))) == rows


def test_arrow_loses_the_nulls_and_codes_that_it_added(tmp_path):
    calls = [[{"name": "f", "arguments": {"n": 1}}], [{"name": "g", "arguments": {"unit": "km"}}]]
    table = datasets.Dataset.from_dict({"calls": calls, "label": [1, 0], "image": [b"\x89PNG", b""]})
    table.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "rows.parquet")
    assert values(str(tmp_path / "rows.parquet")) == [
        {"calls": calls[0], "label": "yes", "image": b"\x89PNG"},
        {"calls": calls[1], "label": "no", "image": b""},
    ]


@pytest.mark.needs("datasets.Json", hasattr(datasets, "Json"))
def test_a_json_column_of_datasets_is_parsed(tmp_path):
    rows = [{"mixed": {"n": 1}}, {"mixed": {"n": "one"}}]
    table = datasets.Dataset.from_list(rows, datasets.Features({"mixed": datasets.Json()}))
    table.to_parquet(tmp_path / "rows.parquet")
    assert values(str(tmp_path / "rows.parquet")) == rows


def test_json_is_parsed_whether_or_not_pyarrow_knows_its_type(tmp_path):
    field = pa.field(
        "one", pa.string(), metadata={"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""}
    )
    schema = pa.schema([field, ("many", pa.list_(field))])
    pq.write_table(pa.table({"one": ['{"n": 1}'], "many": [["2", '"b"']]}, schema), tmp_path / "rows.parquet")
    assert values(str(tmp_path / "rows.parquet")) == [{"one": {"n": 1}, "many": [2, "b"]}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text\nHi, you\nWell, no\n", [{"text": "Hi, you"}, {"text": "Well, no"}]),
        ('Frage\n"Hi, you"\nNo\n', [{"Frage": "Hi, you"}, {"Frage": "No"}]),
        ("Where is it?\nLate, again\n", [{"text": "Where is it?"}, {"text": "Late, again"}]),
        ("prompt, completion\na, 1\n", [A]),
        ("Report for March\n\nFrage;Antwort\na,b;1,5\n", [{"Frage": "a,b", "Antwort": "1,5"}]),
        ("By,me\nOn,Monday\n\nx,y,z\n1,2,3\n4,5,6\n", [dict(x="1", y="2", z="3"), dict(x="4", y="5", z="6")]),  # noqa: C408
        ("Unnamed: 0,prompt,completion,note\n0,a,1\n", [A | {"note": ""}]),
        ('prompt\tcompletion\n"Hi" you\t"5\nb\t2\n', [{"prompt": '"Hi" you', "completion": '"5'}, B]),
    ],
)
def test_tables_as_people_write_them(save, text, expected):
    assert values(save(text, "rows.csv")) == expected


def test_ragged_rows_and_stray_quotes_cost_only_themselves(save):
    found = by_line(save('prompt,completion\nwell, no,1\na,1,,\nx,"open\nb,2\n', "rows.csv"))
    assert (found[3], found[5]) == (A, B)
    assert "3 cells, and the header has 2" in found[2]
    assert "not closed" in found[4]


def test_excel_cells_read_as_shown(save):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "completion"])
    shown = {"007": (7, "000"), "1.10": (1.1, "0.00"), "0.3": (0.1 + 0.2, "General"), "25%": (0.25, "0%")}
    for value, style in shown.values():
        book.active.append(["q", value])
        book.active.cell(book.active.max_row, 2).number_format = style
    assert [row["completion"] for row in values(save(written(book.save)))] == list(shown)


def test_the_sheet_with_the_table_is_read_and_the_others_are_mentioned(save):
    source = save(as_workbook(Notes=[["About"], ["Ours"]], March=[list(A), ["a", "1"]], April=[list(A), ["b", "2"]]))
    assert (values(source), values(source + "@April")) == ([A], [B])
    assert "'April'" in remarks(source)[0]
    with pytest.raises(UserError, match="Did you mean 'April'"):
        values(source + "@Apirl")


def test_text_and_markdown(save):
    def texts(source):
        return {line: row["text"] for line, row in by_line(source).items()}

    assert texts(save("Hi, you\n[1] Well, no\n", "a.txt")) == {1: "Hi, you", 2: "[1] Well, no"}
    source = save("One\ntwo.\n\n\nThree.\n", "a.txt")
    assert texts(source) == {1: "One\ntwo.", 5: "Three."}
    assert texts(source + "@lines") == {1: "One", 2: "two.", 5: "Three."}
    assert texts(source + "@whole") == {1: "One\ntwo.\n\n\nThree."}
    first = "# A\n## B\n\n```\n# code\n```"
    assert texts(save(f"{first}\n\n## C\nEnd\n", "a.md")) == {1: first, 8: "## C\nEnd"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((empty, "has no rows") for empty in ("", "\ufeff \n", "[]", '{"data": []}', "prompt,completion\n")),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        ("\n<!DOCTYPE html>\n<title>404</title>", "web page"),
        (pickle.dumps(ROWS), "pickle"),
        (bytes(range(256)), "not text"),
        (gzip.compress(as_lines(ROWS).encode())[:-20], "cut short"),
        (BINARY_FORMS["parquet"](ROWS)[:-20], "cut short"),
        (zipped(a="1", b="2"), "archive of 2 files"),
        ("prompt,prompt,completion\na,b,c\n", "line 1: the header has 'prompt' 2 times"),
        (json.dumps({"old": [A], "new": [B]}), "rows.csv@old"),
    ],
    ids=range(14),
)
def test_what_is_not_data_is_named(save, content, message):
    with pytest.raises(UserError, match=message):
        values(save(content, "rows.csv"))


def test_limits(save, monkeypatch):
    long = {"prompt": "x" * (limits.MAX_ROW + 1), "completion": "y"}
    assert values(save(as_lines([long, A])))[1] == A
    for content in (as_lines([A, long]), BINARY_FORMS["parquet"]([A, long])):
        assert by_line(save(content)) == {1: A, 2: limits.TOO_LONG}
    with pytest.raises(UserError, match="line 3: the row is over the limit"):
        values(save(as_csv([A, long])))
    assert values(save(as_csv([{"prompt": "x" * 500_000, "completion": "y"}])))[0]["completion"] == "y"

    nested = "".join('{"a": ' + "[" * depth + "]" * depth + "}\n" for depth in (99, 100, 100_000))
    assert [isinstance(row, dict) or row.reason for row in values(save(nested))] == [True, *[limits.TOO_DEEP] * 2]

    monkeypatch.setattr(limits, "MAX_UNPACKED", 2**20)
    for pack in (gzip.compress, lambda content: zipped(rows=content)):
        with pytest.raises(UserError, match="unpacks to over"):
            next(read_rows(save(pack(as_lines([A]).encode() * 100_000))))


@pytest.mark.parametrize("form", ["lines", "minified", "wrapped", "csv"])
def test_memory_does_not_grow_with_the_file(save, form):
    source = save(TEXT_FORMS[form]([{"prompt": "x" * 3000, "completion": "y"}] * 5000))
    tracemalloc.start()
    count = sum(1 for _ in read_rows(source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 6e6

"""A cell reads as its file shows it, and a table keeps its rows and columns."""

import csv
import datetime
import gzip
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tunecli.config.schema import DataSettings
from tunecli.data.formats import read_rows
from tunecli.data.layouts.recognition import recognise
from tunecli.data.rows import Correction
from tunecli.events import Events
from tunecli.inference.inputs import joined, read_inputs
from tunecli.tables import write_table
from tunecli.tasks.generate.rows import PROMPTS
from tunecli.tasks.registry import find_row_kind


def records(path, kind="answers"):
    rows = list(read_rows(str(path)))
    shape = recognise(rows, {}, find_row_kind(kind))
    return [shape.read(row.values) for row in rows]


def is_corrected(record):
    return any(isinstance(note, Correction) for note in record.notes)


@pytest.mark.parametrize(
    ("written", "corrected"),
    [("3.10", True), ("1e3", True), ("0.10000000000000000001", True), ('{"v": [3.10]}', True), ("3.1", False)],
)
def test_a_json_number_is_trained_as_written(tmp_path, written, corrected):
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "q", "completion": {written}, "other": 1.50}}\n' * 2)
    assert (records(path)[0].samples[0].answer, is_corrected(records(path)[0])) == (written, corrected)


def test_labels_3_1_and_3_10_are_two_classes_and_one_number(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"text": "t", "label": {n}}}\n' for n in ("3.1", "3.10")))
    assert [record.label for record in records(path, "labels")] == ["3.1", "3.10"]
    assert [record.label for record in records(path, "numbers")] == [3.1, 3.1]


def test_a_float32_gains_no_digits(tmp_path):
    pq.write_table(pa.table({"prompt": ["q"], "completion": pa.array([3.1], "float32")}), tmp_path / "a.parquet")
    assert records(tmp_path / "a.parquet")[0].samples[0].answer == "3.1"


def workbook(path, header, cells):
    book = openpyxl.Workbook()
    book.active.append(header)
    for value, code in cells:
        book.active.append(["q", value])
        book.active.cell(book.active.max_row, 2).number_format = code
    book.save(path)
    return path


ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
SHOWN = [
    (0.125, "0%", "13%"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (1 / 3, "#,##0.00", "0.33"),
    (1234567.891, "#,##0.00", "1,234,567.89"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0;[Red](#,##0)", "(1,235)"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (12345, "0.00E+00", "1.23E+04"),
    (2.50, '0.0# "kg"', "2.5 kg"),
    (1_500_000, '0.0,,"M"', "1.5M"),
    (-5, ACCOUNTING, "$(5.00)"),
    (0, ACCOUNTING, "$-"),
]


def test_excels_numbers_are_rounded_and_formatted_as_shown(tmp_path):
    cells = [(value, code) for value, code, _ in SHOWN]
    *changed, same = records(workbook(tmp_path / "a.xlsx", ["prompt", "completion"], [*cells, (0.25, "0%")]))
    assert [record.samples[0].answer for record in changed] == [shown for _, _, shown in SHOWN]
    assert all(map(is_corrected, changed)) and same.notes == ()


def test_a_format_that_is_not_followed_is_mentioned(tmp_path):
    cells = [(0.5, "# ?/?"), (5551234, "000-0000"), (datetime.datetime(2025, 3, 1), "mmm-yy")]
    found = records(workbook(tmp_path / "a.xlsx", ["prompt", "completion"], cells))
    assert [record.samples[0].answer for record in found] == ["0.5", "5551234", "2025-03-01"]
    assert all("store it as text" in record.notes[0] for record in found)


def test_a_regression_takes_the_number_under_the_format(tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["text", "label"], [(1234.567, '"$"#,##0.00'), (0.125, "0%")])
    assert [record.label for record in records(path, "numbers")] == [1234.567, 0.125]


def test_a_name_does_not_decide_whether_a_file_is_packed(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(line := b'{"text": "a"}\n')
    (tmp_path / "b.jsonl.xz").write_bytes(gzip.compress(line))
    assert [records(path)[0].samples[0].text for path in tmp_path.iterdir()] == ["a", "a"]


def predicted(path):
    """The table that `predict --data --output` writes for a model that answers in capitals."""
    inputs = read_inputs(str(path), None, DataSettings(train="other.jsonl"), PROMPTS, Events())
    results = [{"output": item.prompt and item.shown["input"].upper()} for item in inputs]
    write_table(output := path.with_name("out.csv"), joined(inputs, results, ["output"], Events()))
    with output.open(newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("name", "write", "index"),
    [
        ("a.csv", pd.DataFrame.to_csv, ""),
        ("a.xlsx", pd.DataFrame.to_excel, ""),
        ("a.csv", lambda table, path: table.to_csv(path, index_label="Unnamed: 0"), "Unnamed: 0"),
        ("a.parquet", pd.DataFrame.to_parquet, "__index_level_0__"),
        *(
            ("a.json", lambda table, path, orient=orient: table.to_json(path, orient=orient), "index")
            for orient in ("columns", "index", "split")
        ),
    ],
)
def test_predictions_keep_the_index_and_the_empty_row(tmp_path, name, write, index):
    write(pd.DataFrame({"text": ["a", "", "c"]}, ["k7", "k8", "k9"]), tmp_path / name)
    header, *rows = predicted(tmp_path / name)
    assert sorted(header) == sorted([index, "text", "output"])
    columns = [[cells[header.index(column)] for cells in rows] for column in (index, "text", "output")]
    assert columns == [["k7", "k8", "k9"], ["a", "", "c"], ["A", "", "C"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "text\na\n\nc\n\n"),
        ("a.csv", "text,,note\na,,x\n,,\n\nc,,\n"),
        ("a.json", json.dumps(["a", None, "c"])),
        ("a.txt@lines", "a\n\nc\n"),
    ],
)
def test_predictions_line_up_with_blank_rows(tmp_path, name, text):
    (tmp_path / name.partition("@")[0]).write_text(text)
    header, *rows = predicted(tmp_path / name)
    assert [cells[-1] for cells in rows] == ["A", "", "C"]
    assert header == (["text", "", "note", "output"] if "note" in text else ["text", "output"])

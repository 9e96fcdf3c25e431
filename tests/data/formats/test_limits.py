"""Small files that stand for gigabytes, and very wide ones. docs/files.md states the limits."""

import json
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from tunecli import UserError
from tunecli.data.formats import limits, read_rows

TEXT, COUNT = "a" * 100_000, 400  # 40 MB


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED", 2**20)
    monkeypatch.setattr("tunecli.data.formats.file.MAX_EXPANSION", limits.MAX_RATIO)


def repeated():
    return pa.DictionaryArray.from_arrays(np.zeros(COUNT, "int32"), [TEXT])


def views():
    array = pa.array([TEXT] + [""] * (COUNT - 1), pa.string_view())
    views = np.frombuffer(array.buffers()[1], "V16", COUNT)  # in place: pyarrow 17 makes no such array from buffers
    views[1:] = views[0]
    return array


def in_one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def parquet(**options):
    return lambda table, path: pq.write_table(table, path, compression="zstd", store_schema=False, **options)


def arrow(new=pa.ipc.new_stream, **options):
    def write(table, path):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table)

    return write


BOMBS = {
    "parquet, dictionary": (repeated, parquet()),
    "parquet, dictionary in a list": (lambda: in_one_list(repeated()), parquet()),
    "parquet, dictionary in a struct": (lambda: pa.StructArray.from_arrays([repeated()], ["content"]), parquet()),
    "parquet, plain": (lambda: pa.array([TEXT] * COUNT), parquet(use_dictionary=False)),
    "parquet, shared prefixes": (
        lambda: in_one_list(pa.array([TEXT] * COUNT)),
        parquet(use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
    ),
    "parquet, runs": (lambda: in_one_list(pa.array(np.zeros(10**6, "int32"))), parquet()),
    "arrow, zstd": (lambda: pa.array([TEXT] * COUNT), arrow(compression="zstd")),
    "feather, lz4": (lambda: pa.array([TEXT * 10] * 40), arrow(pa.ipc.new_file, compression="lz4")),
    "arrow, dictionary": (repeated, arrow()),
    "arrow, runs": (lambda: pa.RunEndEncodedArray.from_arrays([COUNT], [TEXT]), arrow()),
    "arrow, views": (views, arrow()),
    "arrow, list views": (lambda: pa.ListViewArray.from_arrays([0] * COUNT, [1] * COUNT, [TEXT]), arrow()),
    "arrow, nulls": (lambda: in_one_list(pa.nulls(10**6)), arrow()),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_that_expands_too_far_is_refused_before_its_first_row(tmp_path, name):
    values, write = BOMBS[name]
    write(pa.table({"text": values()}), path := str(tmp_path / "rows.dat"))
    with pytest.raises(UserError, match="unpacks to over"):
        next(read_rows(path))


def write_shared_text(path, text, count):
    """A workbook whose cells all show one stored text, as Excel saves them."""
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    override = f'<Override PartName="/xl/texts.xml" ContentType="{SHARED_STRINGS}"/>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", f"{override}</Types>")
    parts["xl/texts.xml"] = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{text}</t></si></sst>'
    rows = '<row><c t="s"><v>0</v></c></row>' * count
    parts["xl/worksheets/sheet1.xml"] = f'<worksheet xmlns="{SHEET_MAIN_NS}"><sheetData>{rows}</sheetData></worksheet>'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def test_a_sheet_counts_each_use_of_a_text(tmp_path):
    write_shared_text(tmp_path / "a.xlsx", TEXT, COUNT)
    with pytest.raises(UserError, match="unpacks to over"):
        next(read_rows(str(tmp_path / "a.xlsx")))


def test_a_long_value_that_is_used_once_is_no_bomb(tmp_path):
    texts = [TEXT, *"abc" * 1000]
    parquet(row_group_size=2000)(pa.table({"text": texts, "turns": [[text] for text in texts]}), tmp_path / "a.parquet")
    assert [row.values["turns"] for row in read_rows(str(tmp_path / "a.parquet"))] == [[text] for text in texts]


NAMES = [f"c{number}" for number in range(limits.MAX_COLUMNS + 1)]
WIDE = {
    "a.csv": lambda path: path.write_text(f"{','.join(NAMES)}\n" * 2),
    "a.jsonl": lambda path: path.write_text(f"{json.dumps(dict.fromkeys(NAMES, 'a'))}\n" * 2),
    "a.json": lambda path: path.write_text(json.dumps(dict.fromkeys(NAMES, ("a", "b")))),
    "a.parquet": lambda path: pq.write_table(pa.table(dict.fromkeys(NAMES, pa.array([1]))), path),
    "a.arrow": lambda path: arrow()(pa.table(dict.fromkeys(NAMES, pa.array([1]))), str(path)),
}


@pytest.mark.parametrize("name", WIDE)
def test_too_many_columns_are_refused(tmp_path, name):
    WIDE[name](tmp_path / name)
    with pytest.raises(UserError, match="limit of 16,384 columns"):
        next(read_rows(str(tmp_path / name)))

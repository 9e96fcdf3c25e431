"""Which line of a table is its header, if any."""

import pytest

from tunecli.data.formats import read_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.layouts.recognition import guess_columns, recognise
from tunecli.tasks.generate.rows import ANSWERS


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", **options):
        (tmp_path / name).write_text(text)
        return list(read_rows(str(tmp_path / name), ReadOptions(**options), (heard := []).append)), heard

    return read


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("utterance,speaker,act\nWhere is my card?,user,question\nIt is here.,agent,inform\n", ()),
        ("said,who,act\nHello,agent,greet\nWhy,user,question\nOK,user,inform\n", ()),
        ("who,act\nuser,question\nagent,inform\n", ("who", "act")),
        ("utterance\nhello\nquestion\n", ()),
    ],
)
def test_a_row_of_words_that_name_columns_is_not_the_header(read, text, names):
    rows, _ = read(text, names=names)
    header, *lines = (line.split(",") for line in text.splitlines())
    assert [row.values for row in rows] == [dict(zip(header, cells, strict=True)) for cells in lines]


HEADERLESS = "Where is my card, please?\tarrival\nIt is late, very late\tarrival\nI lost it, sorry\tlost\n"


def test_a_table_without_a_header_keeps_its_first_row_and_says_so_until_told(read):
    rows, heard = read(HEADERLESS, "a.tsv")
    assert rows[0].values == {"column 1": "Where is my card, please?", "column 2": "arrival"}
    assert "data.header: false" in heard[0]
    assert read(HEADERLESS, "a.tsv", header=False) == (rows, [])
    assert guess_columns(rows, ANSWERS) == {"prompt": "column 1", "completion": "column 2"}
    assert recognise(rows, {"prompt": "2", "completion": "1"}, ANSWERS).columns["prompt"] == "column 2"


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_short_cells_need_the_key(read, name):
    rows, _ = read("one\tun\ntwo\tdeux\n", name, header=False)
    assert [row.values["column 2"] for row in rows] == ["un", "deux"]


def test_questions_may_be_names(read):
    text, names = "What is wrong?,How did we help?\na,b\n", ("What is wrong?", "How did we help?")
    rows, heard = read(text, names=names)
    assert [row.values for row in rows] == [dict(zip(names, "ab", strict=True))]
    assert "data.header: true" in heard[0]
    assert read(text, header=True) == (rows, [])


def test_a_headerless_run_reads_another_files_header(read):
    rows, _ = read("text,label\na,b\n", header=False, is_run_data=False, names=("column 1", "column 2"))
    assert [row.values for row in rows] == [{"text": "a", "label": "b"}]

import csv
import json

import pytest

from tunecli.tables import write_table

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n=1"]
HARMLESS = ["-5", "+1.5e3", "007", "a=b", 'say "hi",\tthen\nleave', "x\r=1", "Grüße", ""]


@pytest.mark.parametrize(("extension", "delimiter"), [("csv", ","), ("TSV", "\t")])
def test_no_cell_is_a_formula_and_others_are_untouched(tmp_path, extension, delimiter):
    path = tmp_path / "new" / f"rows.{extension}"
    write_table(path, [{"=head": text} for text in FORMULAS + HARMLESS] + [{"late": {"a": [1]}}])
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["'=head", "late"]
    assert rows == [*([f"'{text}", ""] for text in FORMULAS), *([text, ""] for text in HARMLESS), ["", '{"a": [1]}']]


def test_json_holds_the_exact_values(tmp_path):
    rows = [{"text": text, "loss": 0.1} for text in [*FORMULAS, *HARMLESS, "\ud800"]]
    for name in ("rows.json", "rows.jsonl"):
        write_table(tmp_path / name, [*rows, {"loss": float("nan")}])
    lines = (tmp_path / "rows.jsonl").read_bytes().splitlines()
    assert json.loads((tmp_path / "rows.json").read_bytes()) == [*map(json.loads, lines)] == [*rows, {"loss": None}]

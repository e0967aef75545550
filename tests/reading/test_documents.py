"""Spreadsheets and JSON Lines."""

import datetime

import numpy as np
import openpyxl
import pytest

from lifestream_storage.reading.formats import json_lines
from tests.reading.helpers import mentions, read, refusal

HEADER = ["site", "when", "a", "ok"]
ROWS = [
    [7, datetime.date(2024, 3, 1), 1.234, True],
    ["a, b;\tc", datetime.datetime(2024, 3, 2, 14, 30), 1e-20, False],
]
ROLES = {"state_column": "site", "time_column": "when"}


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def test_a_sheet_with_a_title_and_a_margin_beside_one_of_notes(workbook):
    rows = [["Results"], [], *([None, *row] for row in [HEADER, *ROWS])]
    table = read(workbook(about=[["Made by hand"]], data=rows), **ROLES)
    assert (table.state, table.features.tolist()) == (["7", "a, b;\tc"], [[1.234, 1], [1e-20, 0]])
    np.testing.assert_array_equal(table.time, np.array(["2024-03-01", "2024-03-02T14:30"], "M8[s]"))
    mentions(table.notes, "read the sheet 'data', and not 'about'")


def test_no_sheet_of_rows_is_left_out_and_no_totals_taken(workbook):
    path = workbook(north=[HEADER, *ROWS], south=[HEADER, ROWS[0]])
    mentions(refusal(path, **ROLES), "'north' and 'south'", "its own file")
    path = workbook(data=[HEADER, *ROWS, ["Total", None, 1.234]])
    mentions(refusal(path, **ROLES), "line 4", "totals")


@pytest.mark.parametrize("chunk", [1, 1000])
def test_json_lines_keep_their_values_whatever_comes_first(csv_file, monkeypatch, chunk):
    monkeypatch.setattr(json_lines, "_CHUNK_BYTES", chunk)
    lines = '\ufeff{"m": {"day": "2024-03-01"}, "a": 1}\r\n\n{"a": 2.5, "m": {"day": "001"}}'
    table = read(csv_file(lines, "t.jsonl"), state_column="m.day")
    assert (table.state, table.features.tolist()) == (["2024-03-01", "001"], [[1], [2.5]])


def test_json_lines_as_python_writes_them_with_a_mixed_column_left_out(csv_file):
    path = csv_file('{"a": 1, "b": NaN, "c": 1}\n{"a": 2, "b": 3, "c": "x"}\n', "t.jsonl")
    assert read(path, exclude=("c",), drop_nonfinite=True).features.tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("last", "cause"),
    [('{"a": "x"}', "'a' holds 'x'"), ('{"a": 2', "one whole JSON"), ("[1]", "one whole JSON")],
)
def test_faults_in_json_lines_are_named(csv_file, last, cause):
    path = csv_file('{"a": 1}\n\n{"a": 2}\n' + last, "t.jsonl")
    mentions(refusal(path), "t.jsonl, line 4", cause)


def test_a_list_that_later_lines_give_as_one_number_is_refused(csv_file, monkeypatch):
    monkeypatch.setattr("lifestream_storage.reading.formats.json_lines._CHUNK_BYTES", 1)
    mentions(refusal(csv_file('{"e": [1.5, 2.5]}\n{"e": 3.5}\n', "t.jsonl")), "t.jsonl")


def test_columns_joined_by_commas_are_answered_with_the_repeated_option(csv_file):
    path = csv_file("a,b,c\n1,2,3\n")
    mentions(refusal(path, categorical=("a,b",)), "--categorical a --categorical b")


def test_a_decimal_comma_is_for_cells_of_text_and_not_of_numbers(workbook):
    path = workbook(data=[["site", "a"], [1.5, 1.234], [1.5, "1.234,5"], [2, "2,5"], [2, 1e-20]])
    table = read(path, state_column="site", decimal=",")
    assert table.features.ravel().tolist() == [1.234, 1234.5, 2.5, 1e-20]
    assert table.state == ["1.5", "1.5", "2", "2"]


def test_merged_cells_give_their_value_to_all_that_they_cover(workbook):
    rows = [["Results"], ["site", "a", "b"], ["p", 1.5, 2.5], [None, None, 3.5], ["q", 4.5, None]]
    book = openpyxl.load_workbook(path := workbook(data=rows))
    for cells in "A1:C1", "A3:A4", "B3:B4", "B5:C5":
        book["data"].merge_cells(cells)
    book.save(path)
    table = read(path, state_column="site")
    assert table.state == ["p", "p", "q"]
    assert table.features.tolist() == [[1.5, 2.5], [1.5, 3.5], [4.5, 4.5]]


@pytest.mark.parametrize("first", [3.0, "=A2*2"])
def test_a_formula_without_a_value_is_no_gap(workbook, first):
    path = workbook(data=[["a", "b"], [1.5, first], [2.5, "=A3*2"]])
    mentions(refusal(path), "cell B3", "'b' has no stored value")
    assert read(path, exclude=("b",)).features.tolist() == [[1.5], [2.5]]

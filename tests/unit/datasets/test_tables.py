"""Parsing and validation of class tables in every supported format."""

import re
import sys
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_csv

from gzsl.config.params import load_params
from gzsl.datasets.class_table.columns import find_roles
from gzsl.datasets.class_table.descriptors import Recipe
from gzsl.datasets.class_table.reader import find_class_table, read_classes
from gzsl.datasets.class_table.summary_rows import report_summary_rows
from gzsl.datasets.tabular import file_formats
from gzsl.datasets.tabular import table as tables
from gzsl.datasets.tabular.cells import detect_decimal_marks, parse_number
from gzsl.errors import GzslError

VALID_CSV = """class,unseen,size,colour
001,false,1.5,red
NA,true,2.25,red|blue
None,false,1200,blue
é,false,4,blue
"""
SEMICOLON_CSV = VALID_CSV.replace(",", ";")
EXPECTED_DESCRIPTORS = [[1.5, 0, 1], [2.25, 1, 1], [1200, 1, 0], [4, 1, 0]]


def write_and_read_classes(tmp_path, content, file_name="classes.csv", **changes):
    """Write `content` unless it is None, and read the classes with the data.* `changes`."""
    if content is not None:
        (tmp_path / file_name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
    overrides = {f"data.{key}": value for key, value in changes.items()}
    settings = load_params(changes={"data.path": tmp_path, **overrides}).data
    return read_classes(settings.classes or find_class_table(tmp_path), settings, {}).classes


def assert_expected_classes(classes):
    assert list(classes.name) == ["001", "NA", "None", "é"]
    assert list(classes.unseen) == [False, True, False, False]
    assert classes.descriptor.tolist() == EXPECTED_DESCRIPTORS
    assert Recipe(**classes.recipe).attributes == ["size", "colour=blue", "colour=red"]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        SEMICOLON_CSV.replace(".", ","),
        SEMICOLON_CSV.replace(".", ",").replace("1200", "1.200"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace("1200", '"1,200"'),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace("\n", "\n\n,,,\n"),
        VALID_CSV.replace("\n", ",,\n"),
        "Class, size and colour\n\nsep=;\n" + SEMICOLON_CSV,
        VALID_CSV.replace("class,unseen,size", " Class ,UNSEEN,Size").replace("red", " Red "),
        VALID_CSV.replace("true", "Yes").replace("false", ""),
        VALID_CSV.replace("unseen", "Seen?").replace("true", "no").replace("false", "yes"),
        VALID_CSV.replace("unseen", "type").replace("true", "Unseen").replace("false", "seen"),
        VALID_CSV.replace("class", "Species"),
        VALID_CSV.replace("red|blue", '"blue, red"'),
        VALID_CSV.replace("red|blue", "Red; blue"),
        VALID_CSV.replace("true", "1").replace("false", "FALSE"),
        "\n".join([VALID_CSV.split()[0], *VALID_CSV.split()[:0:-1]]),
        unicodedata.normalize("NFD", VALID_CSV),
        VALID_CSV.replace("1.5,red", "１．５,ｒｅｄ."),
    ],
)
def test_csv_variants_give_the_same_classes(tmp_path, content):
    assert_expected_classes(write_and_read_classes(tmp_path, content))


def test_workbook_and_parquet_give_the_same_classes(tmp_path):
    frame = pd.DataFrame([line.split(",") for line in VALID_CSV.split()[1:]])
    frame.columns = VALID_CSV.split()[0].split(",")
    frame = frame.assign(size=frame["size"].astype(float), unseen=frame.unseen == "true")
    frame.iloc[[2, 0, 3, 1]].to_parquet(tmp_path / "table.parquet")
    assert_expected_classes(
        write_and_read_classes(tmp_path, None, classes=tmp_path / "table.parquet")
    )
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("data")
    for row in [["My classes"], [], list(frame.columns), *frame.itertuples(index=False)]:
        sheet.append(list(row))
    workbook.save(tmp_path / "Classes.XLSX")
    assert_expected_classes(write_and_read_classes(tmp_path, None))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.replace("2.25", "tall"), "row 3: in the numeric column 'size', 'tall'"),
        (VALID_CSV.replace("2.25", "inf"), "row 3: .*'inf'"),
        (VALID_CSV.replace("2.25,red|blue", ","), "class 'NA' has no descriptor"),
        (VALID_CSV.replace("true", "maybe"), "row 3: 'unseen' is 'maybe'"),
        (VALID_CSV.replace("None", "NA"), "row 4: class 'NA' is in row 3 already"),
        (VALID_CSV.replace("1.5", "1,5"), "row 2: 5 cells under a header of 4"),
        (VALID_CSV.replace("colour", "Size"), "repeats the column 'size'"),
        (VALID_CSV.replace("class", "thing"), "no header row with a column named 'class'"),
        (VALID_CSV.replace("2.25", "45%"), "row 3: .*'45%' has a % sign"),
        (VALID_CSV.replace("red|blue", '"red|blue'), "row 3: a quote is opened"),
        (VALID_CSV.replace(",red", ',"red'), "row 2: a quote is opened"),
        (VALID_CSV + "none,,1,red\n", "row 6: 'none' and 'None' in row 4"),
        (VALID_CSV + "Total,,9,\nCount,,4,\nSource: us,,,\n", "(?s)row 6: 'Total'.*row 7: 'Count'"),
        ("class,seen,unseen,x\na,yes,no,1\nb,no,no,2\n", "row 3: .* disagree"),
        (VALID_CSV.encode("cp1252"), "not UTF-8"),
        ("class;weight\na;1,234\nb;2\n", "may mean 1234 or 1.234"),
        ("class,wings,size\na,x,1\nb,,2\n", "only one value and blanks"),
        ("class,weight\na,5 kg\nb,7 kg\n", "'5 kg' is not a number.*data.columns"),
        (VALID_CSV + "Total,,1207.75,\n", "row 6: 'Total' looks like a summary row"),
        (VALID_CSV.replace("2.25", "3e18"), r"class 'NA', column 'size': value 3e\+18 must be"),
        ("", "no header row"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(GzslError, match=message):
        write_and_read_classes(tmp_path, content)


NUMERIC_CSV = "class,legs,mass\nant,6,0.5\nbat,2,1\ncat,4,4\n"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("class\nMax\n", "Max"),
        ("class\nRex\nFelix\nTotal\n", "Total"),
        ("class\nRex\nFelix\nMax\nCount\n", "Count"),
        ("class\nRex\nFelix\nMax 2\n", "Max 2"),
        ("class,legs,mass\nTotal,4,3\n", "Total"),
        ("class,description\nRex,a dog\nFelix,a cat\nCount,\n", "Count"),
        ("class,description\nRex,a dog\nFelix,a cat\nTotal,a horse\n", "Total"),
        (VALID_CSV + "Max,false,1200,red\n", "Max"),
        (NUMERIC_CSV + "Max,4,30\n", "Max"),
        (NUMERIC_CSV + "Count,2,3\n", "Count"),
        (NUMERIC_CSV + "Total,4,2\n", "Total"),
    ],
)
def test_a_class_may_be_named_like_an_aggregate(tmp_path, content, name):
    (tmp_path / "classes.csv").write_text(content, "utf-8")
    settings = load_params(changes={"data.path": tmp_path}).data
    classes = read_classes(tmp_path / "classes.csv", settings, {}, "some/model").classes
    assert name in classes.name


@pytest.mark.parametrize(
    ("content", "expected_row_numbers"),
    [
        (NUMERIC_CSV + "Total,12,5.5\nAverage,4,1.83\nStDev,2,1.9\n", [5, 6, 7]),
        (NUMERIC_CSV + "Min,2,0.5\nMax,6,4\nCount,3,3\n", [5, 6, 7]),
        (NUMERIC_CSV + "Max,4,30\nTotal,16,35.5\n", [6]),
        (NUMERIC_CSV + "Total,10,5\n", [5]),
        (NUMERIC_CSV + "Total,,\n", [5]),
        (NUMERIC_CSV + "Mean,#DIV/0!,2\n", [5]),
        (VALID_CSV + "Total,,1207.75,all\n", [6]),
        ("class,description\nRex,a dog\nFelix,a cat\nCount,2\n", [4]),
        ("class\nRex\nFelix\nTotal: 2\n", [4]),
        ("class\nRex\nFelix\nGrand Total\n", [4]),
    ],
)
def test_summary_rows_are_found_by_their_cells(tmp_path, content, expected_row_numbers):
    (tmp_path / "classes.csv").write_text(content, "utf-8")
    table = tables.read_table(tmp_path / "classes.csv", ["class"])
    assert [table.rows[index] for index in report_summary_rows(table)] == expected_row_numbers
    assert report_summary_rows(table, [key.upper() for key in table.keys]) == []


def test_all_errors_are_reported_together(tmp_path):
    content = (
        VALID_CSV.replace("2.25", "tall").replace("true", "maybe") + "é,,1,red\nx,1\n,,2,red\n"
    )
    with pytest.raises(GzslError, match="has 5 problems") as error_info:
        write_and_read_classes(tmp_path, content)
    assert sorted(re.findall(r"\n  row (\d)", str(error_info.value))) == list("33678")


@pytest.mark.parametrize("missing", ["NA", "n/a", "?", "-", "#N/A", "NaN", "Unknown"])
def test_missing_value_literals_are_imputed(tmp_path, missing):
    classes = write_and_read_classes(
        tmp_path, f"class,x,size,colour\na,0,1,red\nb,0,{missing},blue\nc,1,5,{missing}"
    )
    assert classes.descriptor[:, 1:].tolist() == [[1, 0, 1], [3, 1, 0], [5, 0.5, 0.5]]


def test_minus_is_a_category_in_a_column_with_plus(tmp_path):
    assert write_and_read_classes(tmp_path, "class,gram\na,+\nb,-\n").descriptor.tolist() == [
        [1, 0],
        [0, 1],
    ]


def test_single_letter_names_are_case_sensitive(tmp_path):
    assert list(write_and_read_classes(tmp_path, "class,x\nA,1\na,2\n").name) == ["A", "a"]


def test_merged_cells_are_filled_and_uncomputed_formulas_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Animals"], ["class", "legs", "double"], ["cat", 4, 8], ["dog"], ["hen", 2, 4]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A1:C1")
    workbook.active.merge_cells("B3:B4")
    workbook.save(tmp_path / "classes.xlsx")
    assert write_and_read_classes(tmp_path, None).descriptor.tolist() == [[4, 8], [4, 6], [2, 4]]
    workbook.active["C4"] = "=2*B3"
    workbook.save(tmp_path / "classes.xlsx")
    with pytest.raises(GzslError, match="column 'double' has formulas"):
        write_and_read_classes(tmp_path, None)
    assert write_and_read_classes(tmp_path, None, ignore=["double"]).descriptor.shape == (3, 1)


def test_vector_entries_count_toward_the_cell_limit(tmp_path, monkeypatch):
    frame = pd.DataFrame({"v": [[1, 2, 3], [4, 5, 6]]}, pd.Index(["a", "b"], name="class"))
    frame.to_parquet(tmp_path / "classes.parquet")
    assert write_and_read_classes(tmp_path, None).descriptor.tolist() == [[1, 2, 3], [4, 5, 6]]
    monkeypatch.setattr(file_formats, "MAX_CELLS", 7)
    with pytest.raises(GzslError, match="has 8 cells"):
        write_and_read_classes(tmp_path, None)


def test_unsupported_workbook_format_is_rejected(tmp_path):
    with pytest.raises(GzslError, match=r"save it as \.xlsx"):
        write_and_read_classes(tmp_path, b"\xd0\xcf", "classes.xls")


def test_blank_cell_is_imputed_with_the_column_mean(tmp_path):
    classes = write_and_read_classes(tmp_path, "class,size,colour\na,1,red\nb,,blue\nc,5,\n")
    assert classes.descriptor.tolist() == [[1, 0, 1], [3, 1, 0], [5, 0.5, 0.5]]


def test_text_embedding_is_scaled_to_the_attribute_variance(tmp_path, monkeypatch):
    def embed_letter_counts(sentences, model):
        return np.array([[text.count("a"), text.count("b")] for text in sentences], float)

    monkeypatch.setattr(
        "gzsl.datasets.class_table.sentence_encoder.embed_sentences", embed_letter_counts
    )
    classes = write_and_read_classes(
        tmp_path, "class,size,Description\nx,10,aab\ny,30,b\nz,80,abbb\n"
    )
    variance = classes.descriptor.var(axis=0)
    assert variance[0] == pytest.approx(variance[1:].sum())
    row = tables.convert_records_to_table(
        [{"class": "w", "size": 30, "description": "b"}], ["class"]
    )
    encoded = Recipe(**classes.recipe).encode(row, find_roles(row, {}))
    np.testing.assert_allclose(encoded[0], classes.descriptor[1], 1e-6)


def test_missing_sentence_transformers_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(GzslError, match="pip install sentence-transformers"):
        write_and_read_classes(tmp_path, "class,description\na,small\n")


def test_oversized_table_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(file_formats, "MAX_CELLS", 10)
    with pytest.raises(GzslError, match="the limit for a table is 10"):
        write_and_read_classes(tmp_path, VALID_CSV)


@given(st.lists(st.floats(-1e9, 1e9), max_size=5), st.sampled_from(".,"))
def test_numbers_round_trip_with_either_decimal_mark(values, decimal_mark):
    cells = [repr(value).replace(".", decimal_mark) for value in [0.5, *values]]
    assert [parse_number(cell, detect_decimal_marks(cells)) for cell in cells] == [0.5, *values]


@given(
    st.lists(st.text("a1 ,;\"'|é=\t", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
)
def test_cells_round_trip_with_any_delimiter(tmp_path, names, delimiter):
    rows = [["class", "x"], *([name, 1] for name in names)]
    path = write_csv(tmp_path / "t.csv", rows, delimiter=delimiter)
    assert tables.read_table(path, ["class"]).keys == names

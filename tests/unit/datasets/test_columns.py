"""Column roles, and the exclusion of identifier and leakage columns."""

import numpy as np
import pytest
from support import write_csv

from gzsl.config.params import load_params
from gzsl.datasets.class_table.column_leakage import find_split_leakage
from gzsl.datasets.class_table.reader import read_classes

CLASS_NAMES = [f"kind {index:02}" for index in range(30)]
HAS_IMAGES_BY_LABEL = {name.replace(" ", "_"): index >= 6 for index, name in enumerate(CLASS_NAMES)}


def write_and_read_table(tmp_path, cells, title_rows=(), labels=HAS_IMAGES_BY_LABEL, **changes):
    rows = [*title_rows, list(cells), *zip(*cells.values(), strict=True)]
    settings = load_params(changes={f"data.{key}": value for key, value in changes.items()}).data
    return read_classes(write_csv(tmp_path / "t.csv", rows), settings, labels)


def build_columns(header, create_cell):
    """Return class names, the attribute 'legs', and a column `header` of `create_cell(index)`."""
    return {
        "class": CLASS_NAMES,
        "legs": [index % 3 for index in range(30)],
        header: list(map(create_cell, range(30))),
    }


def get_column_types(table):
    return {column["column"]: column["reading"] for column in table.columns}


@pytest.mark.parametrize("header", ["Tier", "", "name", "Scientific name"])
@pytest.mark.parametrize("title_rows", [(), (["Traits, by us"], [])])
def test_key_column_is_the_one_that_matches_the_labels(tmp_path, header, title_rows):
    columns = {
        header: CLASS_NAMES,
        "Class": ["mammal", "bird"] * 15,
        "coat": ["fur", "bare", "x"] * 10,
    }
    training_labels = dict(list(HAS_IMAGES_BY_LABEL.items())[6:])
    for variant in (columns, {name: columns[name] for name in (header, "coat")}):
        classes = write_and_read_table(tmp_path, variant, title_rows, training_labels).classes
        assert list(classes.name) == CLASS_NAMES
        assert classes.descriptor.shape[1] == 3 + 2 * ("Class" in variant)


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("SKU", "7{0}{0}"),
        ("Unnamed: 0", "{}"),
        ("rank", "{}"),
        ("link", "http://x.test/{}"),
        ("ref", "AB-{}"),
    ],
)
def test_identifier_column_is_excluded(tmp_path, header, template):
    table = write_and_read_table(tmp_path, build_columns(header, template.format))
    assert table.classes.descriptor.shape == (30, 1)
    assert "identify rows" in table.notes[0]


@pytest.mark.parametrize(
    "create_cell",
    [
        lambda index: 0 if index < 6 else 20 + index * 7 % 40,
        lambda index: 2026 if index < 6 else 2020 + index % 4,
        lambda index: "wanted" if index < 6 else "done",
        lambda index: f"trip {8 + index % 2 if index < 6 else index % 8}",
    ],
)
def test_column_that_leaks_the_split_is_excluded(tmp_path, create_cell):
    table = write_and_read_table(tmp_path, build_columns("x", create_cell))
    assert table.classes.descriptor.shape == (30, 1)
    assert "too well for chance" in get_column_types(table)["x"]
    assert (
        write_and_read_table(
            tmp_path, build_columns("x", create_cell), columns={"X": "category"}
        ).notes
        == ()
    )


def test_gap_is_detected_with_one_unseen_class():
    columns = [[59, 60, 58, 60, 59, 58, 0], [4.5, 20, 0.1, 2, 1.8, 0.5, 9e4], [4, 4, 2, 4, 2, 2, 0]]
    blocks = list(np.array(columns, float)[..., None])
    assert find_split_leakage(blocks, np.arange(7) == 6) == [True, False, False]


def test_leakage_tests_ignore_missing_values_and_constant_columns():
    unseen = np.arange(30) < 6
    leaking = np.arange(30.0)
    leaking[[0, 10]] = np.nan
    columns = [leaking, np.ones(30), np.where(unseen, np.nan, leaking)]
    assert find_split_leakage([column[:, None] for column in columns], unseen) == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(("class_count", "unseen_count"), [(7, 1), (12, 3), (50, 10), (400, 50)])
def test_leakage_false_positives_are_rare(class_count, unseen_count):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(50):
        shape = (8, class_count, 1)
        columns = [*rng.normal(size=shape), *rng.lognormal(0, 2, shape), *rng.integers(0, 2, shape)]
        false_positive_count += any(
            find_split_leakage(columns, np.arange(class_count) < unseen_count)
        )
    assert false_positive_count <= 2


@pytest.mark.parametrize(
    ("create_cell", "reading", "expected_first_row"),
    [
        (lambda index: index + 1, "number", [1]),
        (lambda index: f"{2 + index % 2 * 2}-door", "category", [1, 0]),
        (lambda index: f"{index % 4 + 0.5} kg", "number", [0.5]),
    ],
)
def test_setting_overrides_the_column_type(tmp_path, create_cell, reading, expected_first_row):
    table = write_and_read_table(tmp_path, build_columns("x", create_cell), columns={"x": reading})
    assert table.classes.descriptor[0, 1:].tolist() == expected_first_row


def test_every_column_is_listed_with_its_blanks(tmp_path):
    columns = build_columns("size", lambda index: index % 4 or "") | {
        "notes": CLASS_NAMES,
        "empty": [""] * 30,
    }
    actual = [
        tuple(column.values())
        for column in write_and_read_table(tmp_path, columns, ignore="notes").columns
    ]
    assert actual == [
        ("class", "class names", 0),
        ("legs", "number", 0),
        ("size", "number", 8),
        ("notes", "ignored", 0),
        ("empty", "not used", 0),
    ]

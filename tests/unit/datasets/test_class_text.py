"""Class names and sentences from directory names and class tables."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_photos, load, write_csv

from gzsl.datasets.class_table.class_text import convert_names_to_words, convert_to_words, has_words
from gzsl.datasets.demo import render_demo_dataset
from gzsl.datasets.readers.layout import BENCHMARK_FILE
from gzsl.datasets.schema import ClassText
from gzsl.datasets.survey import survey_dataset
from gzsl.errors import GzslError


@pytest.fixture
def photos(tmp_path):
    return draw_photos(tmp_path / "photos", 4)


def get_class_texts(dataset):
    return dict(zip(dataset.classes.name, dataset.class_texts, strict=True))


def get_unseen_names(dataset):
    return list(dataset.classes.name[dataset.classes.unseen])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("07_golden-retriever", "golden retriever"),
        ("AnnualCrop", "Annual Crop"),
        ("killer+whale", "killer whale"),
        ("cafe\u0301-cre\u0300me\u00a0cup", "café crème cup"),
        ("McLaren", "McLaren"),
        ("3.5 mm jack", "3.5 mm jack"),
        ("737-800", "737-800"),
        ("7 Up", "7 Up"),
        ("C++", "C++"),
        ("grade_A+_egg", "grade A+ egg"),
        ("grade_A-_egg", "grade A- egg"),
        ("017", "017"),
        ("Rotkehlchen_männlich", "Rotkehlchen männlich"),
    ],
)
def test_directory_names_are_converted_to_words(name, expected):
    assert convert_to_words(name) == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"1_cat": "cat", "2_dog": "dog"},
        {"1_cat": "cat"},
        {"09-cat": "cat", "10-SeaLion": "Sea Lion"},
        {"1_cat": "cat", "2_rose": "2 rose", "3_rose": "3 rose"},
        {"1_euro": "1 euro", "50_cent": "50 cent", "3-toed sloth": "3 toed sloth"},
        {"1_circle": "circle", "2_star": "star", "3-toed_sloth": "3 toed sloth"},
        {"7_Up": "7 Up"},
    ],
)
@given(st.lists(st.from_regex(r"[a-z]{5,8}", fullmatch=True), max_size=12))
def test_unnumbered_classes_do_not_change_how_numbers_are_read(expected, unnumbered):
    assert convert_names_to_words([*expected, *unnumbered]) == [*expected.values(), *unnumbered]


def test_has_words_accepts_any_script_and_rejects_codes():
    assert all(map(has_words, ["ox", "猫", "파랑", "кот", "001.Auk"]))
    assert not any(map(has_words, ["ḱ", "017", "n01440764", "A-7"]))


@given(st.text(min_size=1))
def test_converted_name_is_never_empty(name):
    assert convert_to_words(name)


@pytest.mark.parametrize("subdirectory", ["", "images"])
def test_empty_class_directories_are_unseen_without_a_table(photos, subdirectory):
    root = photos.with_name("root")
    shutil.copytree(photos, root / subdirectory)
    (root / "README.md").write_text("Photographs")
    (root / subdirectory / "002.Snow_Leopard").mkdir()
    (root / subdirectory / "fox").mkdir()
    (root / subdirectory / "fox/.gitkeep").touch()
    dataset = load(root, "auto")
    assert get_unseen_names(dataset) == ["002.Snow_Leopard", "fox"]
    assert get_class_texts(dataset)["002.Snow_Leopard"] == ClassText("Snow Leopard", [])
    assert len(dataset.images.path) == 64


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("classes.csv", "Class\nfox\n\nred on sky\n"),
        ("classes.csv", "```csv\nclass\nfox\nred on sky\n```\n"),
        ("classes.txt", "fox\r\nred on sky\r\n"),
        ("classes.json", '["fox", "red on sky"]'),
    ],
)
def test_a_list_of_names_adds_the_unseen_classes(photos, file_name, content):
    (photos / file_name).write_text(content)
    dataset = load(photos, "auto")
    assert get_unseen_names(dataset) == ["fox"]
    assert len(dataset.classes.name) == 17
    assert list(dataset.images.label).count("red on sky") == 4


def test_names_sentences_and_attributes_can_be_combined(photos):
    rows = [
        ["class", "Name", "legs", "description", "Description 2"],
        ["Red_On_Sky", "a kite", "0", "red | in the air", "square"],
        ["fox", "", "4", "", ""],
        ["hen", "chicken", "", "a bird", ""],
    ]
    write_csv(photos / "classes.csv", rows)
    dataset = load(photos, "auto")
    texts = get_class_texts(dataset)
    assert texts["Red_On_Sky"] == ClassText("a kite", ["red", "in the air", "square"])
    assert (texts["fox"], texts["hen"]) == (ClassText("fox", []), ClassText("chicken", ["a bird"]))
    assert dataset.classes.descriptor[:, 0].tolist() == [2] * 14 + [0, 2, 4, 2]
    (photos / "classes.csv").unlink()
    (photos / "classes.json").write_text(json.dumps({"fox": ["red", "sly"], "hen": "a bird"}))
    assert get_class_texts(load(photos, "auto"))["fox"].sentences == ["red", "sly"]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("classes.csv", "fox\nhen\n", "no header row with a column named 'class'"),
        ("classes.csv", "class,description\nfox," + "sly " * 6000, "the limit is 20,000"),
        ("classes.json", '{"fox": "a", "fox": "b"}', "'fox' is in row 2 already"),
        ("classes.json", '{"fox": {"legs": 4}}', "map each to a sentence"),
        ("classes.json", '{"fox": ', "not valid JSON"),
    ],
    ids=range(5),
)
def test_invalid_class_file_error_names_the_cause(photos, file_name, content, message):
    (photos / file_name).parent.mkdir(parents=True, exist_ok=True)
    (photos / file_name).write_text(content)
    with pytest.raises(GzslError, match=message):
        load(photos, "auto")


def test_directory_without_a_row_is_a_class_unless_misspelled(shapes, photos):
    (photos / "classes.txt").write_text("Red_On_Skye")  # a list of the unseen classes alone
    assert get_unseen_names(load(photos, "auto")) == ["Red_On_Skye"]
    shutil.move(photos / "Red_On_Sky", shapes / "images/kite")
    assert "'kite' have no row" in load(shapes, "auto").describe()
    (shapes / "images/grey on sky").rename(shapes / "images/gray on sky")
    with pytest.raises(GzslError, match=r"'gray on sky' \(did you mean 'grey on sky'"):
        load(shapes, "auto")


def test_auto_uses_no_language_model_for_codes_or_benchmarks(tmp_path, shapes, photos):
    render_demo_dataset(tmp_path / "letters", 3, 16, 0)
    assert load(tmp_path / "letters", "auto").class_texts is None
    assert load(shapes, "auto").class_texts
    (shapes / BENCHMARK_FILE).write_text("{}")
    assert load(shapes, "auto").class_texts is None
    assert load(shapes, "owner/model").class_texts
    for index, directory in enumerate(sorted(photos.iterdir())):
        directory.rename(photos / f"{index:03}")
    with pytest.raises(GzslError, match="its names are not words"):
        load(photos, "auto")


def test_missing_empty_directory_is_an_error_only_inside_the_project(photos, tmp_path):
    survey_path = tmp_path / "survey.json"
    enclosing_project = tmp_path
    other_project = tmp_path / "project"
    (photos / "fox").mkdir()
    survey = survey_dataset(photos, None, "auto", enclosing_project, survey_path)
    survey_path.write_text(json.dumps(survey))
    assert survey["empty_folders"] == ["fox"]
    (photos / "fox").rmdir()
    with pytest.raises(GzslError, match="folders 'fox' are missing"):
        survey_dataset(photos, None, "auto", enclosing_project, survey_path)
    assert survey_dataset(photos, None, "auto", other_project, survey_path)["empty_folders"] == []
    shutil.copytree(photos / "Red_On_Sky", photos / "fox")
    assert (
        survey_dataset(photos, None, "auto", enclosing_project, survey_path)["empty_folders"] == []
    )

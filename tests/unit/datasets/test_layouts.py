"""Supported layouts of a dataset directory, and detection of duplicate images."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import load, write_csv

from gzsl.datasets.deduplication import compute_signature, group_duplicates
from gzsl.datasets.survey import survey_dataset
from gzsl.errors import GzslError

CLASS_NAMES = ("cat", "dog", "train", "hen")
ROWS = [(label, index) for label in CLASS_NAMES for index in range(6)]


def make_image(seed, size=64):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)


def write_images(root, format_path=lambda label, index: f"{label}/{index}.png"):
    """Write one distinct image per entry of `ROWS`, and return `root`."""
    for seed, (label, index) in enumerate(ROWS):
        file = root / format_path(label, index)
        file.parent.mkdir(parents=True, exist_ok=True)
        make_image(seed).save(file)
    return root


def load_by_name(root, **overrides):
    """Load a dataset whose class names are its only descriptors, without unseen classes."""
    return load(root, "auto", unseen_fraction=0, **overrides)


def get_split(index, train="train", test="test"):
    return test if index in (1, 4) else train


def assert_user_split_is_applied(dataset):
    images = dataset.images
    assert Counter(images.label) == dict.fromkeys(CLASS_NAMES, 6)
    expected_is_test = [path.endswith(("1.png", "4.png")) for path in images.path]
    assert list(images.split == "test") == expected_is_test


@pytest.mark.parametrize(
    "format_path",
    [
        lambda label, i: f"{get_split(i)}/{label}/{i}.png",
        lambda label, i: (
            f"{get_split(i, 'Training', 'TEST')}/{get_split(i, label, label.title())}/{i}.png"
        ),
        lambda label, i: f"images/{get_split(i, test='valid')}/{label}/{i}.png",
        lambda label, i: f"{get_split(i, test='val')}/images/{label}/{i}.png",
        lambda label, i: f"Images/{label}/{get_split(i)}/{i}.png",
        lambda label, i: f"{label}/{get_split(i, '.', 'Validation')}/{i}.png",
    ],
)
def test_directories_define_the_split(tmp_path, format_path):
    assert_user_split_is_applied(load_by_name(write_images(tmp_path, format_path)))


def test_val_directory_is_the_validation_split_if_a_test_directory_exists(tmp_path):
    write_images(tmp_path, lambda label, i: f"{'val' if i == 0 else get_split(i)}/{label}/{i}.png")
    dataset = load_by_name(tmp_path)
    assert_user_split_is_applied(dataset)
    images = dataset.images
    is_withheld = dataset.classes.withheld[dataset.classes.index(images.label)]
    validation_paths = images.path[~is_withheld & (images.split == "validation")]
    assert {path.partition("/")[0] for path in validation_paths} == {"val"}


@pytest.mark.parametrize("file_name", ["split.csv", "Splits.tsv", "metadata.csv"])
@pytest.mark.parametrize("test_name", ["test", "val"])
def test_table_defines_the_split(tmp_path, file_name, test_name):
    write_images(tmp_path)
    rows = [[f"/data/{label}/{i}.png", get_split(i, test=test_name)] for label, i in ROWS]
    write_csv(tmp_path / file_name, [["photo", "Set"], *rows])
    assert_user_split_is_applied(load_by_name(tmp_path))


def test_unreadable_split_file_is_an_error(tmp_path):
    write_images(tmp_path)
    (tmp_path / "my_split.json").write_text("{}")
    with pytest.raises(GzslError, match=r"my_split\.json' seems to hold a split"):
        load_by_name(tmp_path)


@pytest.mark.parametrize("line_suffix", ["", ".png 3"])
def test_text_lists_define_the_split(tmp_path, line_suffix):
    write_images(tmp_path / "images")
    for split in ("train", "test"):
        lines = [f"{label}/{i}{line_suffix}\n" for label, i in ROWS if get_split(i) == split]
        (tmp_path / f"{split}.txt").write_text("".join(lines))
    assert_user_split_is_applied(load_by_name(tmp_path))


@pytest.mark.parametrize("directory", [".", "images", "photos/2026"])
@pytest.mark.parametrize(
    ("file_name", "header", "extension"),
    [("labels.csv", ["id", "label"], ""), ("classes.csv", ["filename", "class"], ".png")],
)
def test_flat_directory_with_a_label_table(tmp_path, directory, file_name, header, extension):
    write_images(tmp_path, lambda label, i: f"{directory}/x{CLASS_NAMES.index(label)}{i}.png")
    rows = [
        [f"x{CLASS_NAMES.index(label)}{i}{extension}", label, get_split(i)] for label, i in ROWS
    ]
    write_csv(tmp_path / file_name, [[*header, "split"], *rows])
    assert_user_split_is_applied(load_by_name(tmp_path))


def test_label_variants_take_the_most_frequent_spelling(tmp_path):
    write_images(tmp_path, lambda label, i: f"{label}{i}.png")
    rows = [
        [f"{label}{i}.png", {0: label.upper(), 3: f"{label}."}.get(i, label)] for label, i in ROWS
    ]
    write_csv(tmp_path / "labels.csv", [["file", "kind"], *rows])
    assert Counter(load_by_name(tmp_path).images.label) == dict.fromkeys(CLASS_NAMES, 6)


def test_error_for_unlabelled_images_names_a_remedy(tmp_path):
    write_images(tmp_path, lambda label, i: f"{label}{i}.png")
    with pytest.raises(GzslError, match=r"add a labels\.csv"):
        load_by_name(tmp_path)


def test_unlabelled_test_directory_and_non_image_files_are_skipped(tmp_path):
    write_images(tmp_path / "train")
    for name in ("README.md", "train/cat/0.xml", "train/fox/README", "annotations/0.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("hello")
    (tmp_path / "test").mkdir()
    make_image(99).save(tmp_path / "test/1.png")
    make_image(98).save(tmp_path / "train/cat/no extension", "png")
    dataset = load_by_name(tmp_path)
    assert list(dataset.classes.name) == sorted([*CLASS_NAMES, "fox"])
    assert len(dataset.images.path) == 25
    assert set(dataset.images.label[dataset.images.split == "test"]) == set(CLASS_NAMES)
    assert all(text in dataset.describe() for text in ("1 .xml", "test/1.png", "'annotations'"))


@pytest.mark.parametrize(
    ("directory_name", "class_name"),
    [
        ("T-shirt_top", "T-shirt/top"),
        ("T-shirt/top", "T-shirt/top"),
        ("T-shirt:top", "T-shirt/top"),
        ("who", "Who?"),
        ("ankle boot", "ankle\u00a0boot"),
        (".22 cat", ".22 cat"),
        (".net", ".net"),
    ],
)
def test_directory_matches_a_class_name_with_special_characters(
    tmp_path, directory_name, class_name
):
    write_images(
        tmp_path, lambda label, i: f"{directory_name if label == 'cat' else label}/{i}.png"
    )
    shutil.copytree(tmp_path / "dog", tmp_path / ".backup")
    class_names = [class_name, *CLASS_NAMES[1:]]
    write_csv(tmp_path / "classes.csv", [["class"], *([name] for name in class_names)])
    assert Counter(load_by_name(tmp_path).images.label) == dict.fromkeys(class_names, 6)


def test_symlinked_directories_are_followed_and_surveyed(tmp_path):
    storage = write_images(tmp_path / "storage")
    root = tmp_path / "dataset"
    root.mkdir()
    for name in CLASS_NAMES:
        (root / name).symlink_to(storage / name)
    (storage / "cat/cycle").symlink_to(storage)
    assert len(load_by_name(root).images.path) == 24

    def run_survey():
        return survey_dataset(root, None, "auto", tmp_path, tmp_path / "missing.json")

    before = run_survey()
    assert run_survey() == before
    make_image(99).save(storage / "dog/0.png")
    assert run_survey() != before


@pytest.mark.parametrize("seed", range(3))
def test_resized_duplicates_share_a_split(tmp_path, seed):
    for file in list(write_images(tmp_path).rglob("*.png")):
        Image.open(file).resize((45, 45)).save(file.with_suffix(".jpg"), quality=85)
    images = load_by_name(tmp_path, seed=seed).images
    stems = [path.rpartition(".")[0] for path in images.path]
    assert len(set(zip(stems, images.split, strict=True))) == 24


def test_identical_files_in_two_classes_are_reported(tmp_path):
    write_images(tmp_path)
    shutil.copy(tmp_path / "cat/0.png", tmp_path / "dog/x.png")
    assert "cat/0.png = dog/x.png" in load_by_name(tmp_path).describe()


def compute_group_ids(images):
    """Group `images` as distinct files of one class."""
    signatures = np.stack([compute_signature(image) for image in images])
    rows = np.arange(len(images))
    return group_duplicates(signatures, labels=np.zeros_like(rows), digests=rows.astype(str))


@given(st.integers(0, 10**6), st.integers(40, 200))
def test_only_duplicates_are_grouped(seed, size):
    originals = [make_image(seed + index) for index in range(6)]
    group_ids = compute_group_ids([*originals, originals[2].resize((size, size))])
    assert len(set(group_ids[:6])) == 6
    assert group_ids[6] == group_ids[2]


def test_class_of_mutually_similar_images_is_not_grouped():
    assert len(set(compute_group_ids([make_image(0, size) for size in range(60, 70)]))) == 10

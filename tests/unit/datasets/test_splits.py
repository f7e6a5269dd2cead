"""Sampling of the test and validation splits."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gzsl.config.params import load_params
from gzsl.datasets.schema import Classes, Images
from gzsl.datasets.splits import make_split

CLASS_NAMES = np.array(list("abcdefghij"), object)
CLASSES = Classes(
    name=CLASS_NAMES,
    unseen=np.zeros(10, bool),
    withheld=np.zeros(10, bool),
    descriptor=np.empty((10, 0), np.float32),
    recipe={},
)
DEFAULT_SETTINGS = load_params().data


def make_image_table(images_per_class, stem_suffix=""):
    """Return an unsplit table. `stem_suffix` changes the paths, but not the digests."""
    rows = [(name, index) for name in CLASS_NAMES for index in range(images_per_class)]
    return Images(
        path=np.array([f"{name}/{index}{stem_suffix}.jpg" for name, index in rows], object),
        label=np.array([name for name, _ in rows], object),
        split=np.full(len(rows), "", object),
        sha256=np.array([f"{name}{index}" for name, index in rows], object),
        side=np.full(len(rows), 64),
        root="root",
    )


def compute_split_by_path(images, seed=0):
    settings = DEFAULT_SETTINGS.model_copy(update={"seed": seed})
    split_images, _, _ = make_split(images, CLASSES, False, settings)
    return dict(zip(split_images.path, split_images.split, strict=True))


@given(st.integers(0, 1000), st.integers(1, 60))
def test_adding_images_reassigns_no_existing_image(seed, added_count):
    before = compute_split_by_path(make_image_table(70), seed)
    after = compute_split_by_path(make_image_table(70 + added_count), seed)
    assert before.items() <= after.items()


@given(st.integers(0, 1000), st.integers(3, 6))
def test_small_seen_classes_have_test_and_non_test_images(seed, images_per_class):
    split_by_path = compute_split_by_path(make_image_table(images_per_class), seed)
    splits_per_class = [
        {split for path, split in split_by_path.items() if path[0] == name} for name in CLASS_NAMES
    ]
    assert splits_per_class.count({"test"}) == 2  # the unseen classes
    assert all("test" in splits for splits in splits_per_class)


def test_adding_duplicates_reassigns_no_original():
    originals = make_image_table(70)
    duplicates = make_image_table(70, " copy")
    columns = {
        name: np.concatenate([getattr(duplicates, name), getattr(originals, name)])
        for name in ("path", "label", "split", "sha256", "side")
    }
    combined = replace(originals, **columns)
    assert compute_split_by_path(originals).items() <= compute_split_by_path(combined).items()


def test_split_sizes_match_the_configured_fractions():
    splits = list(compute_split_by_path(make_image_table(2000)).values())
    assert abs(splits.count("test") / len(splits) - (0.2 + 0.8 * 0.2)) < 0.01
    assert abs(splits.count("train") / len(splits) - 0.6 * 0.8 * 0.8) < 0.01

"""The demo dataset of accented letters."""

import numpy as np
from PIL import Image
from support import load, read_directory_bytes

from gzsl.datasets.deduplication import compute_signature, group_duplicates
from gzsl.datasets.demo import list_letters, render_demo_dataset


def test_letters_decompose_into_base_and_diacritic():
    assert list_letters()["ḱ"] == ("k", "\u0301")


def test_demo_is_deterministic_and_trains_every_attribute(tmp_path):
    for name in ("first", "second"):
        render_demo_dataset(tmp_path / name, images_per_class=3, size=32, seed=0)
    assert read_directory_bytes(tmp_path / "first") == read_directory_bytes(tmp_path / "second")
    classes = load(tmp_path / "first").classes
    assert classes.descriptor.shape == (156, 35)
    assert classes.descriptor[~classes.unseen & ~classes.withheld].any(axis=0).all()


def test_no_demo_images_are_grouped_as_duplicates(tmp_path):
    render_demo_dataset(tmp_path, images_per_class=4, size=96, seed=0)
    signatures = np.stack(
        [compute_signature(Image.open(file).convert("RGB")) for file in tmp_path.rglob("*.png")]
    )
    rows = np.arange(len(signatures))
    group_ids = group_duplicates(signatures, labels=np.zeros_like(rows), digests=rows.astype(str))
    assert len(set(group_ids)) == 156 * 4


def test_size_below_the_minimum_render_size(tmp_path):
    render_demo_dataset(tmp_path, images_per_class=1, size=16, seed=1)
    assert {Image.open(file).size for file in tmp_path.rglob("*.png")} == {(16, 16)}

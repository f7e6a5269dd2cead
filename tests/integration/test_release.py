"""The released model trains on the test images that gzsl drew, never on those the user marked."""

import shutil

import numpy as np
import pandas as pd
from PIL import Image
from support import UNSEEN, get_tiny_overrides, load, read_directory_bytes, run_stages, write_csv

import gzsl


def remove_unseen_column(shapes):
    table = pd.read_csv(shapes / "classes.csv")
    table.drop(columns="unseen").to_csv(shapes / "classes.csv", index=False)


def write_split_table(shapes):
    files = sorted(path.relative_to(shapes) for path in shapes.glob("images/*/*"))
    rows = [
        [path, "test" if path.stem in "01" or path.parent.name in UNSEEN else "train"]
        for path in files
    ]
    write_csv(shapes / "split.csv", [["path", "split"], *rows])


def test_release_trains_on_drawn_classes_and_images(tmp_path, shapes, weights):
    remove_unseen_column(shapes)
    run_stages(tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes"})
    evaluated, released = (gzsl.load(tmp_path / "models" / name) for name in ("evaluated", "gzsl"))
    assert (evaluated.classes.unseen.sum(), released.classes.unseen.sum()) == (3, 0)
    assert len(released.memory.labels) == 160 > len(evaluated.memory.labels)
    files = sorted(shapes.glob("images/*/*"))
    assert list(released.predict(files)) == [file.parent.name for file in files]


def test_release_excludes_marked_classes(trained, tmp_path, shapes, weights):
    rng = np.random.default_rng(0)
    for path in (path for name in UNSEEN for path in (shapes / "images" / name).iterdir()):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
    run_stages(tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes"})
    assert read_directory_bytes(tmp_path / "models/gzsl") == read_directory_bytes(
        trained / "models/gzsl"
    )
    assert read_directory_bytes(trained / "models/gzsl") != read_directory_bytes(
        trained / "models/evaluated"
    )


def test_release_equals_the_evaluated_model_if_nothing_was_drawn(tmp_path, shapes, weights):
    write_split_table(shapes)
    run_stages(tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes"})
    assert read_directory_bytes(tmp_path / "models/gzsl") == read_directory_bytes(
        tmp_path / "models/evaluated"
    )


def test_release_excludes_marked_test_images_of_a_drawn_class(shapes):
    remove_unseen_column(shapes)
    rows = [
        [path.relative_to(shapes), "test" if path.stem == "0" else "train"]
        for path in shapes.glob("images/*/*")
    ]
    write_csv(shapes / "split.csv", [["path", "split"], *rows])
    dataset = load(shapes)
    released = dataset.released
    assert dataset.drawn
    assert list(released.split == "test") == [path.endswith("/0.png") for path in released.path]


def test_release_excludes_a_duplicate_of_a_marked_image(shapes):
    shutil.copy(shapes / "images/=1+1/0.png", shapes / "images/red on sky/copy.png")
    released = load(shapes).released
    test_images = released.select_rows(released.split == "test")
    assert list(test_images.path[~np.isin(test_images.label, UNSEEN)]) == [
        "images/red on sky/copy.png"
    ]

"""Loading, validation and splitting of a dataset directory with a class table."""

import os
import shutil
import sys
import unicodedata

import numpy as np
import pytest
from support import UNSEEN, load, read_directory_bytes, start, write_csv

from gzsl.datasets.readers import image_directory
from gzsl.errors import GzslError
from gzsl.io.files import atomic_directory, hash_file


def drop_unseen_column(dataset_directory):
    path = dataset_directory / "classes.csv"
    rows = [line.split(",") for line in path.read_text("utf-8").splitlines()]
    write_csv(path, [row[:1] + row[2:] for row in rows])


def get_class_splits(dataset, class_names):
    return set(dataset.images.split[np.isin(dataset.images.label, class_names)])


def test_unseen_classes_are_test_only_and_withheld_classes_never_train(shapes):
    dataset = load(shapes)
    classes = dataset.classes
    assert set(classes.name[classes.unseen]) == set(UNSEEN)
    assert get_class_splits(dataset, UNSEEN) == {"test"}
    assert get_class_splits(dataset, classes.name[classes.withheld]) == {"validation", "test"}
    assert list(dataset.build_summary()["counts"].values()) == [13, 3, 3, 56, 42, 32, 30, 8]
    assert list(load(shapes, seed=1).images.split) != list(dataset.images.split)


def test_unmarked_unseen_classes_are_sampled_or_have_no_images(shapes):
    drop_unseen_column(shapes)
    dataset = load(shapes)
    assert dataset.classes.unseen.sum() == 3
    assert "this run is an evaluation" in dataset.describe()
    assert "test" not in load(shapes, unseen_fraction=0, test_fraction=0).images.split
    shutil.rmtree(shapes / "images/grey on sky")
    classes = load(shapes).classes
    assert list(classes.name[classes.unseen]) == ["grey on sky"]


def test_misspelled_class_directory_gets_a_suggestion(shapes):
    (shapes / "images/grey on sky").rename(shapes / "images/gray on sky")
    with pytest.raises(GzslError, match=r"'gray on sky' \(did you mean 'grey on sky'\?\)"):
        load(shapes)


def test_system_files_nesting_case_and_unicode_form_do_not_affect_labels(shapes):
    root = shapes / "images"
    for name in (".DS_Store", "=1+1/Thumbs.db", "=1+1/._0.png"):
        (root / name).write_bytes(b"junk")
    (root / "=1+1/nested").mkdir()
    (root / "=1+1/0.png").rename(root / "=1+1/nested/0.PNG")
    (root / "파랑").rename(root / unicodedata.normalize("NFD", "파랑"))
    (root / "red on sky").rename(root / "Red On Sky")
    labels = list(load(shapes).images.label)
    assert [labels.count(name) for name in ("=1+1", "파랑", "red on sky")] == [10] * 3


def test_all_unreadable_files_are_listed(shapes):
    truncated_file = shapes / "images/=1+1/0.png"
    truncated_file.write_bytes(truncated_file.read_bytes()[:900])
    (shapes / "images/red on sky/notes.jpg").write_text("hello")
    with pytest.raises(GzslError, match=r"(?s)2 files.*0\.png.*notes\.jpg: not an image"):
        load(shapes)


@pytest.mark.parametrize("seed", range(4))
def test_identical_files_share_a_split(shapes, seed):
    for file in list(shapes.glob("images/*/[0-5].png")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    shutil.copy(shapes / "images/=1+1/9.png", shapes / "images/red on sky/stray.png")
    images = load(shapes, seed=seed).images
    assert len(set(zip(images.sha256, images.split, strict=True))) == len(set(images.sha256))


def test_user_split_is_applied_and_validated(shapes):
    shutil.copy(shapes / "images/red on sky/5.png", shapes / "images/red on sky/0.png")
    files = [file for file in shapes.glob("images/*/*") if file.parent.name not in UNSEEN]
    rows = [
        [f".\\images\\{file.parent.name}\\{file.name}", "Test" if file.stem == "0" else "TRAIN"]
        for file in files
    ]
    write_csv(shapes / "split.csv", [["Path", "Split"], *rows], delimiter=";")
    dataset = load(shapes)
    assert dataset.build_summary()["counts"]["seen test images"] == 13
    assert "identical to a training image: 1." in dataset.describe()
    for invalid_rows, message in [
        (rows[1:], "does not list"),
        ([*rows, ["=1+1/0.png", "train"]], "their class is marked unseen"),
        ([*rows, ["images/none.png", "train"]], "there is no image"),
        ([*rows, ["=1+1/0.png", "spare"]], "write train, val or test"),
    ]:
        write_csv(shapes / "split.csv", [["path", "split"], *invalid_rows])
        with pytest.raises(GzslError, match=message):
            load(shapes)


def test_identical_descriptors_are_reported(shapes):
    with (shapes / "classes.csv").open("a") as file:
        file.write("twin,true,red,sky\n")
    assert "'red on sky', 'twin' have identical descriptors" in load(shapes).describe()


def test_process_and_thread_backends_give_equal_results(shapes, monkeypatch):
    files = sorted(shapes.rglob("*.png"))
    damaged_rows = (3, 130)
    for row in damaged_rows:
        files[row].write_text("damaged")
    *thread_arrays, thread_errors = image_directory.inspect_files(files)
    monkeypatch.setattr(image_directory, "_MAX_FILES_FOR_THREADS", 0)
    *process_arrays, process_errors = image_directory.inspect_files(files)
    expected_errors = {row: f"{files[row]}: not an image" for row in damaged_rows}
    assert process_errors == thread_errors == expected_errors
    assert all(map(np.array_equal, process_arrays, thread_arrays, strict=True))
    digests = process_arrays[0]
    assert digests[-1] == hash_file(files[-1])


def test_worker_processes_exit_when_their_parent_is_killed(tmp_path):
    fifo = tmp_path / "blocking.png"
    os.mkfifo(fifo)
    script = f"""from pathlib import Path
from gzsl.datasets.readers import image_directory
image_directory._MAX_FILES_FOR_THREADS = 0
image_directory.inspect_files([Path({str(fifo)!r})])"""
    with start(tmp_path, sys.executable, "-c", script) as parent, fifo.open("wb"):
        parent.kill()  # opening the FIFO has returned, so a worker is reading it
        parent.communicate(timeout=60)  # returns once every process has closed stdout
    assert parent.returncode


def test_interrupted_write_preserves_the_existing_directory(shapes):
    before = read_directory_bytes(shapes.parent)
    with pytest.raises(KeyboardInterrupt), atomic_directory(shapes) as temp_directory:
        (temp_directory / "partial").write_text("x")
        raise KeyboardInterrupt
    assert read_directory_bytes(shapes.parent) == before

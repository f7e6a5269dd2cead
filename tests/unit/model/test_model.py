"""Loading a model, predicting with it and adding classes to it."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import (
    QUICK_OVERRIDES,
    UNSEEN,
    cli,
    make_toy_features,
    read_directory_bytes,
    run_stages,
    write_csv,
)

import gzsl
from gzsl.errors import GzslError


@pytest.fixture
def model_directory(trained, tmp_path):
    return shutil.copytree(trained / "models/evaluated", tmp_path / "moved")


@pytest.fixture(scope="module")
def image_paths(trained):
    return sorted(trained.glob("shapes/images/*/0.png"))


def test_moved_model_agrees_with_the_pipeline(trained, model_directory):
    expected = pd.read_parquet(trained / "results/predictions.parquet")
    model = gzsl.load(model_directory)
    paths = [trained / "shapes" / path for path in expected.path]
    assert list(model.predict(paths)) == list(expected.predicted)
    np.testing.assert_allclose(model.predict_proba(paths).max(1), expected.probability, atol=1e-4)
    assert {path.suffix for path in model_directory.iterdir()} == {".json", ".safetensors"}


def test_paths_pil_images_and_arrays_agree(model_directory, image_paths):
    model = gzsl.load(model_directory)
    image = Image.open(image_paths[0])
    array = np.asarray(image)
    expected = model.embed([image_paths[0]])
    for source in (image_paths[0], str(image_paths[0]), image, array, array / 255, array[None]):
        np.testing.assert_array_equal(model.embed(source), expected)
    assert model.predict([]).shape == (0,)
    assert set(model.predict(image_paths, among="unseen")) <= set(UNSEEN)
    assert not set(model.predict(image_paths, among="seen")) & set(UNSEEN)


def test_output_formats_agree(model_directory, trained, capsys, tmp_path):
    command = (
        "predict",
        model_directory,
        trained / "shapes/images/=1+1",
        "-k",
        3,
        "--among",
        "unseen",
    )
    lines = [json.loads(line) for line in cli(capsys, *command, "--format", "jsonl").splitlines()]
    assert [line["rank"] for line in lines] == [1, 2, 3] * 10
    assert sum(line["probability"] for line in lines) == pytest.approx(10, abs=1e-3)
    cli(capsys, *command, "-o", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").to_dict("records") == lines
    rows = list(csv.DictReader(io.StringIO(cli(capsys, *command))))
    assert {row["predicted"] for row in rows} == {"<script>alert(1)", "'=1+1", "파랑"}


def test_unreadable_images_are_reported_and_skipped(model_directory, image_paths, capsys, tmp_path):
    (tmp_path / "broken.jpg").write_text("no")
    with pytest.raises(SystemExit, match="2 of the files"):
        cli(
            capsys,
            "predict",
            model_directory,
            image_paths[0],
            tmp_path / "broken.jpg",
            "absent.png",
            image_paths[1],
        )
    stdout, stderr = capsys.readouterr()
    assert [row[0] for row in csv.reader(io.StringIO(stdout))] == [
        "path",
        *map(str, image_paths[:2]),
    ]
    assert "broken.jpg" in stderr and "absent.png" in stderr


@pytest.mark.parametrize("name", ["model.json", "classes.json", "backbone.safetensors"])
def test_damaged_file_is_reported(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:-9] + b"123456789")
    with pytest.raises(GzslError, match=f"{name} is .*damaged"):
        gzsl.load(model_directory)


def test_backbone_replaced_after_loading_is_detected(model_directory, image_paths, trained):
    model = gzsl.load(model_directory)
    shutil.copy(trained / "models/lowres/backbone.safetensors", model_directory)
    with pytest.raises(GzslError, match="changed"):
        model.predict(image_paths)


def test_newer_format_is_reported(model_directory):
    (model_directory / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(GzslError, match=r"format 99.*upgrade"):
        gzsl.load(model_directory)


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-c", "from gzsl.cli import main; main(['-h'])"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in process.stdout
    assert "torch" not in process.stderr


def test_explanations_list_the_discriminating_attributes(model_directory, trained):
    model = gzsl.load(model_directory)
    features = model.features(trained / "shapes/images/red on sky/0.png")
    pair = model.classes.index(np.array(["red on sky", "blue on sky"]))[None]
    reasons = model.explain_features(features, pair, 5)[0]
    assert reasons[0] == "more colour=red"
    assert set(reasons) <= {"more colour=red", "less colour=blue"}


def test_add_class_preserves_the_other_scores(model_directory, image_paths, tmp_path, capsys):
    original_contents = read_directory_bytes(model_directory)
    table = write_csv(
        tmp_path / "new.csv", [["Class", "Ground", "Colour"], ["mix", "sky", "red|blue"]]
    )
    cli(capsys, "add-class", model_directory, table, "-o", tmp_path / "extended")
    original = gzsl.load(model_directory)
    extended = gzsl.load(tmp_path / "extended")
    assert read_directory_bytes(model_directory) == original_contents
    assert set(extended.classes_) - set(original.classes_) == {"mix"}
    scores = extended.scores(extended.features(image_paths))[:, extended.classes_ != "mix"]
    np.testing.assert_allclose(scores, original.scores(original.features(image_paths)), atol=1e-4)
    with pytest.raises(SystemExit, match="not an empty folder"):
        cli(capsys, "add-class", model_directory, table, "-o", model_directory)
    with pytest.raises(SystemExit, match="no part of a model"):
        cli(capsys, "add-class", model_directory, table, "-o", tmp_path, "--overwrite")
    cli(capsys, "add-class", model_directory, table, "-o", model_directory, "--overwrite")
    assert read_directory_bytes(model_directory) == read_directory_bytes(tmp_path / "extended")


def test_added_classes_are_recognised(tmp_path):
    features, labels, is_train, descriptors = make_toy_features()
    rows = [
        {"class": label, **dict(zip("abcde", descriptor, strict=True))}
        for label, descriptor in descriptors.items()
    ]
    pd.DataFrame(rows[:24]).to_csv(tmp_path / "classes.csv", index=False)
    pd.DataFrame({"label": labels[is_train], "features": list(features[is_train])}).to_parquet(
        tmp_path / "x.parquet"
    )
    run_stages(
        tmp_path,
        QUICK_OVERRIDES
        | {"data.path": ".", "data.features": "x.parquet", "data.unseen_fraction": 0},
    )
    model = gzsl.load(tmp_path / "models/gzsl").add_classes(rows[24:])
    correct = model.classes_[model.predict_top_k(features, 1)[0][:, 0]].astype(int) == labels
    assert min(correct[labels >= 24].mean(), correct[(labels < 24) & ~is_train].mean()) > 0.7


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"class": "=1+1", "colour": "red", "ground": "sky"}, "is in the model already"),
        ({"class": "x", "colour": "red"}, "lacks the columns 'ground'"),
        ({"class": "x", "colour": "gren", "ground": "sky"}, "did you mean 'green'"),
    ],
)
def test_invalid_class_rows_are_rejected(model_directory, row, message):
    with pytest.raises(GzslError, match=message):
        gzsl.load(model_directory).add_classes([row])


def test_add_classes_accepts_a_data_frame(trained):
    model = gzsl.load(trained / "models/gzsl")
    row = {"colour": "red", "ground": "sky|sand"}
    from_frame = model.add_classes(pd.DataFrame([row], index=["kite"]))
    assert from_frame.head.weight.equal(model.add_classes([{"class": "kite"} | row]).head.weight)


def test_repr_is_one_short_line(trained):
    model = gzsl.load(trained / "models/gzsl").remove_classes("red on sky")
    width = model.widths["backbone"]
    assert repr(model) == (
        f"<Model: 12 seen and 3 unseen classes, feature widths {{'backbone': {width}}}, edits: 1>"
    )

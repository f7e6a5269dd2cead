"""Files of every released format must load, and give the same results, in every later version.

Each directory in formats/ was written by the release of that format. Never regenerate one.
"""

import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, get_tiny_overrides, run, set_params, write_csv

from gzsl.cli import main
from gzsl.config.params import load_params
from gzsl.datasets.schema import Images
from gzsl.datasets.shards import read_features
from gzsl.model.manifest import FORMAT_VERSION
from gzsl.model.model import Model


@pytest.mark.parametrize("directory", sorted(Path(__file__).parent.glob("[0-9]")))
def test_stored_models_give_the_expected_predictions(directory, monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file, **kwargs: directory / "hub" / file
    )
    fp32_runtime = load_params(
        changes={"runtime.precision": "fp32", "runtime.device": "cpu"}
    ).runtime
    model = Model.load(directory / "model", fp32_runtime)
    expected = json.loads((directory / "expected.json").read_text())
    np.testing.assert_allclose(
        model.predict_proba(directory / "image.png")[0], expected["image"], atol=1e-3
    )
    images = Images.read(directory / "images.parquet")
    all_rows = np.ones(len(images.path), bool)
    features = np.hstack(
        [read_features(path, images, all_rows) for path in sorted(directory.glob("features*"))]
    )
    assert model.predict_top_k(features, 1)[0][:, 0].tolist() == expected["features"]
    if "familiar" in expected:
        assert model.is_familiar(features + expected["shift"]).tolist() == expected["familiar"]
        assert [edit["edit"] for edit in model.edits] == expected["edits"]
        sentences = {name: list(values) for name, values in model.sentences.items()}
        assert sentences == expected["sentences"]
    row = {"class": "new", "colour": "red|blue", "ground": "sky"}
    assert "new" in model.add_classes([row]).classes_


@pytest.mark.parametrize("directory", sorted(ROOT.glob("tests/formats/1-methods/*/")))
def test_format_1_of_every_method_is_edited_and_saved_as_before(directory, tmp_path):
    expected = json.loads(directory.with_name("expected.json").read_text())
    row = {"class": "new", "a": 1, "b": 0, "c": -1, "d": 0, "e": 1}
    Model.load(directory).save(tmp_path / "upgraded")
    manifest = json.loads((tmp_path / "upgraded/model.json").read_text())
    assert manifest["format_version"] == FORMAT_VERSION
    for source in (directory, tmp_path / "upgraded"):
        scores = Model.load(source).add_classes([row]).scores(np.array(expected["features"]))
        np.testing.assert_allclose(scores, expected[directory.name], atol=0.02, rtol=1e-3)


def test_commands_accept_a_format_1_model(tmp_path, capsys):
    model_directory = shutil.copytree(ROOT / "tests/formats/1/model", tmp_path / "model")
    table = write_csv(tmp_path / "new.csv", [["class", "colour", "ground"], ["x", "red", "sky"]])
    predict_command = [
        "predict",
        str(model_directory),
        str(ROOT / "tests/formats/1/image.png"),
        "--among",
        "seen",
    ]
    main([*predict_command, "--explain", "1"])
    before = capsys.readouterr().out
    main(["add-class", str(model_directory), str(table), "-o", str(model_directory), "--overwrite"])
    main([*predict_command, "--explain", "1"])
    assert capsys.readouterr().out == before
    assert "x" in Model.load(model_directory).classes_


def test_check_in_a_project_with_other_settings(tmp_path, shapes, monkeypatch, capsys):
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/split.py").touch()
    (tmp_path / "params.yaml").write_text("data: {test_fraction: 0.5, own: 1}\nhybrid: {own: 2}")
    monkeypatch.chdir(tmp_path)
    main(["check", str(shapes)])
    assert 55 < int(re.search(r"(\d+) seen test images", capsys.readouterr().out)[1]) < 75


@pytest.mark.slow
def test_every_command_works_in_a_project_of_the_first_release(tmp_path, shapes, weights):
    archive = subprocess.run(["git", "archive", "a5a2edd"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "released", filter="data")
    released = "import sys; sys.path.insert(0, 'released/src'); from gzsl.cli import main; main()"
    run(tmp_path, "python", "-c", released, "init", "project", "--data", shapes)
    changes = {
        name: value
        for name, value in get_tiny_overrides(weights).items()
        if name != "language.model"
    }
    set_params(project := tmp_path / "project", changes)
    run(project, "dvc", "exp", "run", "-n", "first")
    assert json.loads((project / "models/gzsl/model.json").read_text())["format_version"] == 1

    assert "13 seen classes" in run(project, "gzsl", "check", shapes)
    assert "| first | done |" in run(project, "gzsl", "compare")
    run(project, "gzsl", "export", tmp_path / "exported")
    assert (tmp_path / "exported/res101.mat").is_file()
    table = write_csv(tmp_path / "new.csv", [["class", "colour", "ground"], ["x", "red", "sky"]])
    run(project, "gzsl", "add-class", "models/gzsl", table, "-o", tmp_path / "more")
    assert "x" in Model.load(tmp_path / "more").classes_
    expected = pd.read_parquet(project / "results/predictions.parquet")
    files = [shapes / path for path in expected.path]
    run(project, "gzsl", "predict", "models/gzsl", *files, "-o", tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet").predicted) == list(expected.predicted)

"""Prediction: input types, class subsets, explanations, pickling and threads."""

import io
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, cli

import gzsl
from gzsl.config.params import load_params
from gzsl.errors import GzslError

FP32_RUNTIME = load_params(changes={"runtime.precision": "fp32", "runtime.device": "cpu"}).runtime


@pytest.fixture(scope="module")
def model(trained):
    return replace(gzsl.load(trained / "models/gzsl"), runtime=FP32_RUNTIME)


@pytest.fixture(scope="module")
def image_paths(trained):
    return sorted(trained.glob("shapes/images/*/0.png"))


def test_predict_reports_every_skipped_file(trained, image_paths, tmp_path, capsys):
    shutil.copy(image_paths[0], tmp_path / "a.png")
    for name in ("a.CR3", "b.jxl", "c.unknown"):
        (tmp_path / name).write_bytes(b"\xff\x0a undecodable")
    with pytest.raises(SystemExit, match="1 of the files"):
        cli(capsys, "predict", trained / "models/gzsl", tmp_path)
    output, errors = capsys.readouterr()
    assert len(output.splitlines()) == 2
    assert "b.jxl: the format .jxl is not supported" in errors
    assert "'a.CR3', 'c.unknown'" in errors


def test_bytes_files_and_tensors_agree(model, image_paths):
    content = image_paths[0].read_bytes()
    expected = model.embed(image_paths[0])
    tensor = torch.tensor(np.asarray(Image.open(image_paths[0]))).permute(2, 0, 1)
    buffer = io.BytesIO()
    buffer.write(content)
    with image_paths[0].open("rb") as file:
        for source in (content, bytearray(content), buffer, file, tensor, tensor[None]):
            np.testing.assert_array_equal(model.embed(source), expected)
    mixed = [content, buffer, (tensor / 255).requires_grad_()]
    np.testing.assert_allclose(model.embed(mixed), np.repeat(expected, 3, 0), atol=1e-5)
    with pytest.raises(GzslError, match="not an image"):
        model.predict(b"no")


def test_among_accepts_class_names(model, image_paths, trained, capsys):
    names = ["red on sky", "파랑"]
    probabilities = model.predict_proba(image_paths, among=names)
    logits = model.scores(model.features(image_paths))
    columns = model.classes.index(np.array(names))
    np.testing.assert_allclose(probabilities[:, columns], logits[:, columns].softmax(1), atol=1e-6)
    rows = cli(
        capsys,
        "predict",
        trained / "models/gzsl",
        *image_paths,
        "--among",
        names[0],
        "--among",
        names[1],
    )
    assert rows.startswith("path,predicted,probability,familiar\n")
    assert {row.split(",")[1] for row in rows.splitlines()[1:]} == set(names)
    for invalid, message in ((["red on skyy"], "did you mean"), ([], "is empty"), ("파랑", "list")):
        with pytest.raises(GzslError, match=message):
            model.predict(image_paths, among=invalid)


def test_pickle_is_independent_of_the_model_directory(trained, image_paths, tmp_path):
    model = gzsl.load(shutil.copytree(trained / "models/gzsl", tmp_path / "model"))
    expected = model.predict_proba(image_paths)
    pickled = pickle.dumps(model)
    shutil.rmtree(tmp_path / "model")
    restored = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert type(restored) is type(model)
    np.testing.assert_array_equal(restored.predict_proba(image_paths), expected)
    temp_directory = restored.encoders["backbone"].directory
    del restored
    assert not temp_directory.exists()


def test_concurrent_predictions_agree(trained, image_paths):
    expected = [gzsl.load(trained / "models/gzsl").predict_proba(file) for file in image_paths[:4]]
    with ThreadPoolExecutor(8) as executor:
        results = list(
            executor.map(gzsl.load(trained / "models/gzsl").predict_proba, image_paths[:4] * 6)
        )
    np.testing.assert_array_equal(results, expected * 6)


def test_explanations_by_sentences_ignore_lower_ranked_classes():
    model = gzsl.load(ROOT / "tests/formats/3/model")
    assert "language" in model.widths
    features = np.random.default_rng(0).normal(size=(20, sum(model.widths.values())))
    rankings, _ = model.predict_top_k(features, 3)
    expected = model.explain_features(features, rankings[:, :2], 2)
    assert model.explain_features(features, rankings, 2) == expected

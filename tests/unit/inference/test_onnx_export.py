"""Agreement of the exported ONNX graph with the model."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, cli

import gzsl
from gzsl.config.params import load_params
from gzsl.encoders.resize import preprocess_batch

FP32_RUNTIME = load_params(changes={"runtime.precision": "fp32", "runtime.device": "cpu"}).runtime
STANDALONE_SCRIPT = """import sys, numpy, onnxruntime
sys.modules["torch"] = sys.modules["gzsl"] = None
session = onnxruntime.InferenceSession(sys.argv[1])
batches = numpy.load(sys.argv[2]).values()
results = [session.run(["probabilities"], {"pixels": batch})[0] for batch in batches]
numpy.save(sys.argv[3], numpy.vstack(results))
print(session.get_modelmeta().custom_metadata_map["classes"])"""


@pytest.fixture(scope="module")
def model(trained):
    return replace(gzsl.load(trained / "models/gzsl"), runtime=FP32_RUNTIME)


@pytest.fixture(scope="module")
def image_paths(trained):
    return sorted(trained.glob("shapes/images/*/0.png"))


@pytest.mark.parametrize("source", ["adapted", "tests/formats/1/model", "tests/formats/2/model"])
def test_onnx_agrees_at_any_size(source, model, image_paths, tmp_path, capsys):
    directory = tmp_path / "adapted" if source == "adapted" else ROOT / source
    onnx_path = tmp_path / "model.onnx"
    if source == "adapted":
        model.adapt(image_paths[:5]).save(directory)
    onnx_path.write_text("a user's file")
    with pytest.raises(SystemExit, match="is not what `gzsl onnx` writes"):
        cli(capsys, "onnx", directory, "-o", onnx_path)
    cli(capsys, "onnx", directory, "-o", onnx_path, "--overwrite")
    assert str(ROOT).encode() not in onnx_path.read_bytes()
    batches = [
        np.stack([Image.open(file).resize(size) for file in image_paths[:count]])
        for count, size in ((16, (32, 32)), (1, (90, 40)), (3, (21, 100)), (1, (1, 1)))
    ]
    np.savez(tmp_path / "in.npz", *batches)
    command = [
        sys.executable,
        "-c",
        STANDALONE_SCRIPT,
        onnx_path,
        tmp_path / "in.npz",
        tmp_path / "out.npy",
    ]
    names = subprocess.run(command, capture_output=True, check=True).stdout
    loaded = replace(gzsl.load(directory), runtime=FP32_RUNTIME)
    assert json.loads(names) == list(loaded.classes_)
    expected = loaded.predict_proba([image for batch in batches for image in batch])
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=0.01)


def test_documented_onnx_snippet_agrees_with_predict(model, image_paths, tmp_path, monkeypatch):
    section = (ROOT / "docs/model.md").read_text("utf-8").partition("## ONNX")[2]
    snippet = re.search(r"(?s)```python\n(.*?)```", section)[1]
    monkeypatch.chdir(tmp_path)
    model.onnx("model.onnx")
    image = Image.open(image_paths[0])
    transparent = image.convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 32, 20))
    sixteen_bit = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 16)
    for variant in (image, transparent, sixteen_bit):
        variant.save("a.jpg", "png")
        exec(snippet, variables := {})
        assert variables["predicted"] == model.predict("a.jpg")[0]
        expected = model.predict_proba("a.jpg")
        np.testing.assert_allclose(variables["probabilities"], expected, atol=0.01)
    without_torch = "import sys; sys.modules['torch'] = None\n" + snippet
    subprocess.run([sys.executable, "-c", without_torch], check=True)


@given(
    st.integers(1, 140),
    st.integers(1, 140),
    st.sampled_from([0, 0.75, 1]),
    st.sampled_from(["bicubic", "bilinear"]),
)
def test_graph_resize_matches_pillow(model, height, width, crop_fraction, interpolation):
    encoder = model.extractor.encoders[0]
    encoder = type(encoder)(
        encoder.network,
        replace(encoder.spec, least_kept=crop_fraction, interpolation=interpolation),
    )
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    batch = torch.tensor(pixels)[None]
    expected = encoder.preprocess(Image.fromarray(pixels))
    width_first = preprocess_batch(batch, encoder.spec)[0]
    height_first = preprocess_batch(batch.transpose(1, 2), encoder.spec)[0].transpose(0, 1)
    # Pillow begins with either axis, and its fixed-point sums may round a half the other way.
    error = min(
        ((resized - expected).abs() for resized in (width_first, height_first)), key=torch.mean
    )
    assert error.mean() < 0.25 and error.max() <= 2

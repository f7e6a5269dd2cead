"""The models that the stages store, compared with those that `train_model` returns."""

import json
import shutil
from dataclasses import replace

from support import QUICK_OVERRIDES, read_directory_bytes

import gzsl
from gzsl.config.params import load_params
from gzsl.datasets.schema import Classes, Images
from gzsl.datasets.shards import read_samples
from gzsl.model.training import train_model
from gzsl.model_selection.folds import Problem


def test_model_stores_no_training_setting_and_ignores_unknown_settings(trained, tmp_path):
    directory = shutil.copytree(trained / "models/gzsl", tmp_path / "model")
    assert not [
        name for name, data in read_directory_bytes(directory).items() if b"instance_weight" in data
    ]
    manifest = json.loads((directory / "model.json").read_text())
    manifest["experts"]["backbone"]["train_classifier"]["smoothing"] = 0.1
    (directory / "model.json").write_text(json.dumps(manifest))
    expected = gzsl.load(trained / "models/gzsl").experts["backbone"]
    actual = gzsl.load(directory).experts["backbone"]
    assert actual.fitting == expected.fitting


def test_stages_and_train_model_give_the_same_model(trained, tmp_path):
    classes = Classes.read(trained / "data/split/classes.parquet")
    images = Images.read(trained / "data/split/images.parquet")
    params = load_params(changes=QUICK_OVERRIDES)
    samples = read_samples(trained / "data/features/tuned", images, classes)
    problem = Problem.from_samples(samples, classes, params.hybrid.folds)
    model = train_model({"backbone": problem}, params).model
    encoders = gzsl.load(trained / "models/evaluated").encoders
    replace(model, encoders=encoders).save(tmp_path / "model")
    assert read_directory_bytes(tmp_path / "model") == read_directory_bytes(
        trained / "models/evaluated"
    )

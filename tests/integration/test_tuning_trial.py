"""A failed trial skips fine-tuning, and a successful one does not change its result."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support import get_tiny_overrides, read_directory_bytes, run_stages, until

from gzsl.datasets.schema import Classes, Images
from gzsl.finetune import tuner
from gzsl.finetune.validation import BackboneValidator, SampleSize
from gzsl.io.files import read_json
from gzsl.runtime.device import Runtime


@pytest.fixture
def trial_overrides(shapes, weights, monkeypatch):
    """Parameters for a stage of 6 steps, which is long enough for a trial of 2."""
    monkeypatch.setattr(tuner, "_TRIAL_STEPS", 2)
    return get_tiny_overrides(weights) | {"data.path": str(shapes), "train_lowres.epochs": 3}


def test_failed_trial_keeps_the_pretrained_weights(tmp_path, trial_overrides, weights):
    run_stages(tmp_path, trial_overrides | {"backbone.min_gain": 101})
    actual = load_file(tmp_path / "models/gzsl/backbone.safetensors")
    expected = {key: tensor for key, tensor in load_file(weights).items() if "head" not in key}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    for stage in ("train_lowres", "finetune_highres"):
        assert not pd.read_csv(tmp_path / f"results/curves/{stage}.csv").loss.any()
    assert "A short trial of tuning" in (tmp_path / "results/report.md").read_text("utf-8")


def test_successful_trial_changes_no_weight(tmp_path, trial_overrides, monkeypatch):
    stages = until("train_lowres")
    with_trial = run_stages(tmp_path / "trial", trial_overrides, stages) / "models/lowres"
    monkeypatch.setattr(tuner, "_TRIAL_STEPS", 3)  # half of the stage, so the trial is skipped
    without_trial = run_stages(tmp_path / "no trial", trial_overrides, stages) / "models/lowres"
    assert read_json(with_trial / "record.json")["trial"]["pays"]
    assert read_json(without_trial / "record.json")["trial"] is None
    for directory in (with_trial, without_trial):
        (directory / "record.json").unlink()
    assert read_directory_bytes(with_trial) == read_directory_bytes(without_trial)


def test_validation_sample_is_bounded_and_has_no_test_image(trained, tmp_path):
    images = Images.read(trained / "data/split/images.parquet")
    classes = Classes.read(trained / "data/described.parquet")
    sample_size = SampleSize(
        train_images=3, tuned_validation_images=1, withheld_validation_images=4, max_classes=(5, 2)
    )
    features_directory = trained / "data/features/pretrained"
    validator = BackboneValidator(
        images,
        classes,
        features_directory,
        sample_size,
        Runtime.from_settings(),
        tmp_path,
        cache=None,
    )
    sample = validator.sample
    assert set(sample.split) == {"train", "validation"}
    assert sorted(np.unique(sample.label, return_counts=True)[1]) == [4] * 7
    assert classes.withheld[classes.get_presence_mask(sample.label)].sum() == 2

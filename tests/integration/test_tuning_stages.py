"""The fine-tuning stages with convolutional backbones, and when they keep the pretrained one."""

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support import (
    create_random_backbone,
    get_tiny_overrides,
    read_directory_bytes,
    read_metrics,
    run_stages,
    until,
)

import gzsl


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_convolutional_backbones_run_through_every_stage(name, tmp_path, shapes):
    initial_state = create_random_backbone(name, tmp_path).network.state_dict()
    overrides = {"data.path": "shapes", "backbone.name": name}
    run_stages(tmp_path, get_tiny_overrides(tmp_path / f"{name}.safetensors") | overrides)
    final_state = load_file(tmp_path / "models/gzsl/backbone.safetensors")
    updated_keys = {
        key for key, tensor in final_state.items() if not torch.equal(tensor, initial_state[key])
    }
    assert len(updated_keys) > len(final_state) / 4
    assert not [key for key in updated_keys if "running" in key]
    expected = pd.read_parquet(tmp_path / "results/predictions.parquet")
    model = gzsl.load(tmp_path / "models/evaluated")
    actual = model.predict([shapes / path for path in expected.path])
    assert list(actual) == list(expected.predicted)
    assert read_metrics(tmp_path)["S"] > 60


@pytest.mark.parametrize(
    "overrides",
    [{"train_lowres.epochs": 0, "finetune_highres.epochs": 0}, {"backbone.min_gain": 101}],
)
def test_pretrained_weights_are_kept_unchanged(tmp_path, shapes, weights, overrides):
    overrides = get_tiny_overrides(weights) | {"data.path": "shapes"} | overrides
    run_stages(tmp_path, overrides, until("extract tuned"))
    initial_state = load_file(weights)
    final_state = load_file(tmp_path / "models/highres/backbone.safetensors")
    assert all(torch.equal(tensor, initial_state[key]) for key, tensor in final_state.items())
    features_directory = tmp_path / "data/features"
    assert read_directory_bytes(features_directory / "tuned") == read_directory_bytes(
        features_directory / "pretrained"
    )

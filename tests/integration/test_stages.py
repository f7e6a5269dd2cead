"""Invariants of the pipeline's outputs, with the stages run in this process."""

import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import (
    UNSEEN,
    get_tiny_overrides,
    read_directory_bytes,
    read_metrics,
    run_stages,
    until,
)

from gzsl.config.params import load_params
from gzsl.errors import GzslError


def test_noise_in_test_images_changes_no_evaluated_weight(trained, tmp_path, shapes, weights):
    table = pd.read_parquet(trained / "data/split/images.parquet")
    rng = np.random.default_rng(0)
    for path in table.path[table.split == "test"]:
        Image.fromarray(rng.integers(256, size=(90, 70, 3), dtype=np.uint8)).save(shapes / path)
    run_stages(tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes"})
    noisy_files = read_directory_bytes(tmp_path / "models")
    original_files = read_directory_bytes(trained / "models")
    changed_paths = [path for path in noisy_files if noisy_files[path] != original_files[path]]
    assert {path.parts[0] for path in changed_paths} == {"gzsl"}
    assert read_metrics(tmp_path)["validation"] == read_metrics(trained)["validation"]
    assert read_metrics(tmp_path)["H"] < 30 < read_metrics(trained)["H"]


def test_two_runs_are_byte_identical(trained, tmp_path, shapes, weights):
    run_stages(
        tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes", "runtime.workers": 1}
    )
    for directory in ("data", "models", "results"):
        assert read_directory_bytes(tmp_path / directory) == read_directory_bytes(
            trained / directory
        )


def test_withheld_classes_do_not_tune_the_backbone(trained, tmp_path, shapes, weights):
    table = pd.read_parquet(trained / "data/split/images.parquet")
    for path in table.path[table.split == "validation"]:
        Image.open(shapes / path).rotate(90).save(shapes / path)
    run_stages(
        tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes"}, until("train_lowres")
    )
    weights_path = "models/lowres/backbone.safetensors"
    assert (tmp_path / weights_path).read_bytes() == (trained / weights_path).read_bytes()


def test_feature_files_open_in_pandas(trained):
    frame = pd.read_parquet(trained / "data/features/tuned")
    assert list(frame.path) == list(pd.read_parquet(trained / "data/split/images.parquet").path)
    schema = pq.read_schema(trained / "data/features/tuned/part-000000.parquet")
    assert schema.field("features").type.list_size == 64
    assert b'"name": "test_vit", "size": 48' in schema.metadata[b"gzsl"]


@pytest.mark.parametrize("test_fraction", [0.2, 0])
@pytest.mark.parametrize("is_listed", [True, False])
def test_run_without_unseen_images(tmp_path, shapes, weights, is_listed, test_fraction):
    for name in UNSEEN:
        shutil.rmtree(shapes / "images" / name)
    lines = (shapes / "classes.csv").read_text("utf-8").splitlines(keepends=True)
    (shapes / "classes.csv").write_text(
        "".join(line for line in lines if is_listed or "True" not in line), "utf-8"
    )
    changes = {
        "data.path": "shapes",
        "data.test_fraction": test_fraction,
        "data.unseen_fraction": 0,
    }
    metrics = read_metrics(run_stages(tmp_path, get_tiny_overrides(weights) | changes))
    assert [metrics[name] for name in ("U", "H", "zsl", "ausuc")] == [None] * 4
    assert (metrics["S"] is None) == (test_fraction == 0)
    assert metrics["validation"]["H"] > 30
    report = (tmp_path / "results/report.md").read_text("utf-8")
    assert ("There are no unseen test images" in report) == is_listed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hybrid.stpes": 3}, r"hybrid.stpes is not a setting \(did you mean 'steps'"),
        ({"hybird.steps": 3}, r"hybird is not a setting \(did you mean 'hybrid'"),
        ({"hybrid.method": "best"}, "hybrid.method is 'best'.*'contrastive'"),
        ({"train_lowres.epochs": -1}, "train_lowres.epochs is -1"),
        ({"hybrid.steps": True}, "should be a number"),
        ({"data.test_fraction": 1}, "less than 1"),
    ],
)
def test_error_names_the_invalid_param(changes, message):
    with pytest.raises(GzslError, match=message):
        load_params(changes=changes)


def test_exponent_string_is_parsed_as_a_number():
    assert load_params(changes={"hybrid.rate": "1e-05"}).hybrid.rate == 0.00001


def test_nodes_need_a_launcher():
    with pytest.raises(GzslError, match="need a launcher"):
        load_params(changes={"runtime.nodes": 2})

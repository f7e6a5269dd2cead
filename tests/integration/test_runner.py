"""`run_pipeline`, which needs no DVC, git, dvc.yaml or change of the working directory."""

import shutil

import pytest
from support import STAGES, draw_shapes, get_tiny_overrides, read_directory_bytes, run_stages

from gzsl.config.params import load_params
from gzsl.errors import GzslError
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.skipping import SkipReason, read_skip_reason
from gzsl.pipeline.runner import run_pipeline


def test_outputs_equal_those_of_single_stages(tmp_path, monkeypatch, weights, language_model):
    expected_directory = tmp_path / "stages"
    draw_shapes(expected_directory / "shapes")
    draw_shapes(expected_directory / "pool", 1)
    shutil.copy(weights, expected_directory / "weights.safetensors")
    project = shutil.copytree(expected_directory, tmp_path / "project")
    changes = get_tiny_overrides("weights.safetensors") | {
        "data.path": "shapes",
        "data.classes": "shapes/classes.csv",
        "data.unlabelled": "pool",
        "language.model": str(language_model),
    }
    run_stages(expected_directory, changes, ["demo", *STAGES])

    working_directory = tmp_path / "empty"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    run_pipeline(load_params(changes=changes), project)

    for name in ("data", "models", "results"):
        actual, expected = (
            read_directory_bytes(project / name),
            read_directory_bytes(expected_directory / name),
        )
        assert actual.keys() == expected.keys()
        assert not [path for path in expected if actual[path] != expected[path]]
    assert not list(working_directory.iterdir())
    assert not list(project.glob(".resume*"))


def test_several_processes_are_rejected(tmp_path):
    with pytest.raises(GzslError, match=r"runtime\.processes is 2"):
        run_pipeline(load_params(changes={"runtime.processes": 2}), tmp_path)


def test_skipped_outputs_record_their_reason(trained):
    expected_reasons = {
        paths.LANGUAGE_FEATURES: SkipReason.NO_LANGUAGE_MODEL,
        paths.LANGUAGE_MODEL: SkipReason.NO_LANGUAGE_MODEL,
        paths.LANGUAGE_SYNTHETIC: SkipReason.NO_LANGUAGE_MODEL,
        paths.POOL: SkipReason.NO_UNLABELLED_IMAGES,
        paths.LOWRES: None,
        paths.SYNTHETIC: None,
    }
    assert {path: read_skip_reason(trained / path) for path in expected_reasons} == expected_reasons


def test_kept_backbone_skips_low_resolution_training(trained, tmp_path):
    project = shutil.copytree(trained, tmp_path / "project")
    shutil.copytree(project / paths.HIGHRES, project / "kept")
    run_stages(project, {"backbone.keep": "kept"}, ["train_lowres", "finetune_highres"])
    assert read_skip_reason(project / paths.LOWRES) is SkipReason.KEPT_BACKBONE
    assert read_directory_bytes(project / paths.HIGHRES) == read_directory_bytes(project / "kept")

"""Pipeline projects and parameter overrides that the benchmarks share."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import yaml
from safetensors.torch import save_file

from benchmarks.measuring import ENVIRONMENT, ROOT
from gzsl.cli import init
from gzsl.config.defaults import read_defaults
from gzsl.io.discovery import walk_files
from gzsl.io.files import write_text
from gzsl.runtime.device import fork_seeded_rng

type Overrides = Mapping[str, Any]  # parameter values by dotted key

# Holds DVC's run cache and the cached scores, so a second run recomputes only what changed.
CACHE_DIRECTORY = ROOT / ".benchmarks"

DEIT_BACKBONE = {"backbone.name": "deit_tiny_patch16_224.fb_in1k"}
NO_LANGUAGE_MODEL = {"language.model": "none"}
FROZEN_BACKBONE = {"train_lowres.epochs": 0, "finetune_highres.epochs": 0}

FIXED_SPLIT_DATASETS = {"flowers": "flowers102", "birds": "birds2010"}  # title: subdirectory
RANDOM_SPLIT_DATASETS = ("eurosat", "signs", "pets")  # `data.seed` draws their unseen classes

STAGES = (
    "survey",
    "split",
    "extract pretrained",
    "extract_language",
    "describe",
    "train_lowres",
    "finetune_highres",
    "extract tuned",
    "extract_unlabelled",
    "cross_validate",
    "train_hybrid",
    "synthesize",
    "train_classifier",
    "release",
    "evaluate",
    "report",
)


def parse_data_directory(description: str | None) -> Path:
    """Return the only command-line argument, the data directory, as an absolute path."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", type=Path, help="the datasets; see docs/accuracy.md")
    directory: Path = parser.parse_args().directory
    return directory.resolve()


def prepare_project(project: Path, overrides: Overrides) -> Path:
    """Create or update `project` with this checkout's code and `overrides`, and return it."""
    if not project.exists():
        init.create(project, None)
    for name in ("src", "stages"):
        shutil.copytree(ROOT / name, project / name, dirs_exist_ok=True)
    shutil.copyfile(ROOT / "dvc.yaml", project / "dvc.yaml")
    (project / "params.yaml").write_text(yaml.safe_dump(read_defaults(overrides)))
    return project


def reproduce_stage(overrides: Overrides, stage: str) -> Path:
    """Run the shared project up to the DVC stage `stage`, and return the project's directory."""
    project = prepare_project(CACHE_DIRECTORY / "project", overrides)
    command = [sys.executable, "-m", "dvc", "repro", stage]
    subprocess.run(command, cwd=project, env=ENVIRONMENT, stdout=sys.stderr, check=True)
    return project


def make_name_only_overrides(dataset: Path) -> Overrides:
    """Return overrides that read `dataset` with its unseen classes but without its descriptors."""
    class_table = pd.read_csv(dataset / "classes.csv", usecols=["class", "unseen"])
    table_path = CACHE_DIRECTORY / f"{dataset.name} names.csv"
    write_text(table_path, class_table.to_csv(index=False))
    return {"data.path": str(dataset), "data.classes": str(table_path)}


def copy_sample_images(data_directory: Path, output_directory: Path, image_count: int) -> Path:
    """Copy `image_count` flower images, evenly from all classes. Return `output_directory`."""
    paths = list(walk_files(data_directory / "flowers102/images"))
    output_directory.mkdir()
    for index in range(image_count):
        source = paths[index * len(paths) // image_count]
        shutil.copyfile(source, output_directory / f"{index:05d}.jpg")
    return output_directory


def write_tiny_vit(directory: Path) -> dict[str, Any]:
    """Write random weights for timm's test ViT to `directory`, and return overrides that use them.

    The negative `backbone.min_gain` makes the pipeline always keep the fine-tuned weights.
    """
    weights_path = directory / "tiny.safetensors"
    with fork_seeded_rng(0):
        save_file(timm.create_model("test_vit").state_dict(), weights_path)
    return {
        "backbone.name": "test_vit",
        "backbone.weights": str(weights_path),
        "backbone.min_gain": -100,
    }

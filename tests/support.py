"""Small datasets, and functions that run stages and commands."""

import csv
import json
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from benchmarks import measuring
from benchmarks.measuring import ROOT as ROOT
from benchmarks.projects import STAGES
from gzsl.cli import main
from gzsl.config.defaults import DEFAULTS_PATH
from gzsl.config.params import load_params
from gzsl.config.schema import apply_overrides
from gzsl.datasets.class_table.descriptors import build_numeric_recipe
from gzsl.datasets.loader import load_dataset
from gzsl.datasets.readers.precomputed_features import build_image_table
from gzsl.datasets.schema import Classes
from gzsl.datasets.shards import Samples
from gzsl.datasets.splits import make_split
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.model.training import train_model
from gzsl.model_selection.folds import Problem
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.runner import STAGE_FUNCTIONS
from gzsl.runtime.startup import set_up_process

# Stages run in the test process, which therefore gets the settings of a stage process.
set_up_process()

ENVIRONMENT = {k: v for k, v in measuring.ENVIRONMENT.items() if k != "PYTHONDONTWRITEBYTECODE"} | {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "grey": (90,) * 3}
GROUNDS = {"white": (255,) * 3, "black": (0,) * 3, "sand": (230, 200, 120), "sky": (130, 200, 240)}
ODD_NAMES = {"red on white": "<script>alert(1)", "green on black": "=1+1", "blue on sand": "파랑"}
UNSEEN = ("<script>alert(1)", "=1+1", "파랑")


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def draw_shape(foreground, background, rng):
    """Return a noisy `(32, 32, 3)` image of a square at a random offset."""
    pixels = np.full((32, 32, 3), background)
    x, y = rng.integers(2, 9, 2)
    pixels[y : y + 22, x : x + 22] = foreground
    return (pixels + rng.normal(0, 25, pixels.shape)).clip(0, 255).astype(np.uint8)


def draw_photos(directory, count=10):
    """Write the images of `draw_shapes` without a class table, in directories like Red_On_Sky."""
    shapes_directory = draw_shapes(directory.with_name("drawn"), count)
    plain_names = {odd_name: plain_name for plain_name, odd_name in ODD_NAMES.items()}
    directory.mkdir()
    for class_directory in shapes_directory.glob("images/*"):
        name = plain_names.get(class_directory.name, class_directory.name)
        class_directory.rename(directory / name.title().replace(" ", "_"))
    return directory


def draw_shapes(directory, count=10):
    """Write a dataset of coloured squares: 16 classes, 3 of them unseen, of `count` images each."""
    rng = np.random.default_rng(0)
    rows = [["class", "unseen", "colour", "ground"]]
    for colour, foreground in COLOURS.items():
        for ground, background in GROUNDS.items():
            name = ODD_NAMES.get(f"{colour} on {ground}", f"{colour} on {ground}")
            rows.append([name, name in UNSEEN, colour, ground])
            class_directory = directory / "images" / name
            class_directory.mkdir(parents=True)
            for index in range(count):
                pixels = draw_shape(foreground, background, rng)
                Image.fromarray(pixels).save(class_directory / f"{index}.png")
    write_csv(directory / "classes.csv", rows)
    return directory


def make_toy_features(classes=30, unseen=6, count=20, width=24, seed=0):
    """Return features, labels, a training mask, and the descriptors by label.

    The features are a noisy linear function of the descriptors. The last classes are unseen.
    """
    rng = np.random.default_rng(seed)
    descriptors = rng.normal(size=(classes, 5))
    centres = descriptors @ rng.normal(size=(5, width)) + 0.2 * rng.normal(size=(classes, width))
    labels = np.repeat(np.arange(classes), count)
    features = (centres[labels] + 0.4 * rng.normal(size=(len(labels), width))).astype(np.float32)
    is_train = (labels < classes - unseen) & (np.arange(len(labels)) % 4 > 0)
    return features, labels, is_train, dict(enumerate(descriptors))


QUICK_OVERRIDES = {
    "hybrid.steps": 8,
    "hybrid.hidden": 32,
    "hybrid.embedding_size": 32,
    "hybrid.projection_size": 16,
    "hybrid.comparator_hidden": 8,
    "hybrid.batch_size": 32,
    "hybrid.folds": 2,
    "synthesize.per_class": 30,
    "train_classifier.steps": 10,
}


def train_toy_model(changes=None, sizes=15):
    """Return a model of 24 seen classes, features, labels, and each row's index within its class.

    Descriptors explain the centres only in part, so images improve the 6 unseen classes.
    `sizes` is the number of training rows per class: one value, or one for each class.
    """
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(30), 40)
    ranks = np.arange(1200) % 40
    descriptors = rng.normal(size=(30, 5)).astype(np.float32)
    centres = 0.3 * descriptors @ rng.normal(size=(5, 64)) + 0.5 * rng.normal(size=(30, 64))
    features = (1 + centres[labels] + rng.normal(size=(1200, 64))).astype(np.float32)
    names = np.array([f"{label:02d}" for label in range(30)], object)
    is_unseen = np.arange(30) >= 24
    recipe = build_numeric_recipe(descriptors).model_dump()
    is_train = ~is_unseen[labels] & (ranks < np.broadcast_to(sizes, 30)[labels])
    params = load_params(changes=QUICK_OVERRIDES | {"data.test_fraction": 0} | (changes or {}))
    classes = Classes(names, is_unseen, np.zeros(30, bool), descriptors, recipe)
    images = build_image_table(features[is_train], names[labels[is_train]])
    images, classes, _ = make_split(images, classes, True, params.data)
    problem = Problem.from_samples(
        Samples.from_split(features[is_train], images, classes), classes, 5
    )
    return train_model({"backbone": problem}, params).model, features, labels, ranks


def cli(capsys, *arguments):
    """Run the command line in this process, and return its standard output."""
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def get_tiny_overrides(weights):
    """Return the parameter overrides for a run of a few seconds on the tiny ViT."""
    return QUICK_OVERRIDES | {
        "demo.images_per_class": 4,
        "demo.size": 32,
        "language.model": "none",
        "backbone.name": "test_vit",
        "backbone.weights": str(weights),
        "backbone.min_gain": -100,
        "train_lowres.size": 32,
        "train_lowres.epochs": 1,
        "train_lowres.images_per_class": 4,
        "finetune_highres.size": 48,
        "finetune_highres.images_per_class": 2,
    }


def set_params(directory, changes):
    path = directory / "params.yaml"
    raw_params = apply_overrides(path if path.exists() else DEFAULTS_PATH, changes)
    path.write_text(yaml.safe_dump(raw_params, sort_keys=False))


def until(stage):
    """Return the stages up to and including `stage`."""
    return STAGES[: STAGES.index(stage) + 1]


def run_stages(directory, changes, stages=STAGES):
    """Apply `changes` to params.yaml, and run `stages` with `directory` as working directory."""
    directory.mkdir(exist_ok=True)
    set_params(directory, changes)
    with chdir(directory):
        context = StageContext(load_params(Path("params.yaml")), Path(), Path.cwd(), ROOT)
        for stage in stages:
            STAGE_FUNCTIONS[stage.replace(" ", "@")](context)
    return directory


def start(directory, *command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [str(part) for part in command], cwd=directory, env=ENVIRONMENT, **pipes
    )


def run(directory, *command, check=True):
    """Return the output of `command`, which must succeed if `check` is true and fail if not."""
    process = start(directory, *command)
    try:
        output = process.communicate(timeout=600)[0]
    except BaseException:
        for running_process in [*psutil.Process(process.pid).children(recursive=True), process]:
            running_process.kill()
        raise
    assert (process.returncode == 0) == check, output
    return output


def load(path, language="none", **changes):
    overrides = {f"data.{key}": value for key, value in changes.items()}
    return load_dataset(load_params(changes={"data.path": path, **overrides}).data, language)


def read_metrics(directory):
    return json.loads((directory / "results/metrics.json").read_text())


def read_directory_bytes(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {file.relative_to(directory): file.read_bytes() for file in files}


def create_random_backbone(name, directory):
    """Return a timm model with random weights, saved in `directory` as `name`.safetensors."""
    torch.manual_seed(0)
    weights_path = directory / f"{name}.safetensors"
    save_file(timm.create_model(name).state_dict(), weights_path)
    return TimmEncoder.from_pretrained(name, weights_path)

"""Datasets for the base-to-new protocol of Zhou et al., which prompt-tuning papers report.

The first half of the classes are base classes, with 16 training images each. The others are new
classes, with none. `runs.compute_base_to_new_score` computes the protocol's metric.
"""

import csv
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.projects import CACHE_DIRECTORY, Overrides
from gzsl.io.files import atomic_directory, read_json

CLIP_MODEL = "timm/vit_base_patch16_clip_224.openai"
PROMPTS = {
    "flowers102": "a photo of a {}, a type of flower.",
    "eurosat": "a centered satellite photo of {}.",
}
# Method, flowers and eurosat. docs/accuracy.md names the sources.
PUBLISHED_ROWS = [
    ["CLIP, zero-shot", "74.8", "60.0"],
    ["CoOp", "74.1", "68.7"],
    ["PromptSRC", "86.0", "82.3"],
    ["SkipTuning", "85.7", "87.5"],
    ["ArGue", "85.4", "91.2"],
]
_SHOT_COUNT = 16


class _Example(NamedTuple):
    path: Path
    label: int
    class_name: str


def prepare_dataset(data_directory: Path, name: str) -> Overrides:
    """Write the protocol's version of dataset `name` unless cached, and return its overrides.

    `name` is a key of `PROMPTS` and a subdirectory of `data_directory`.
    """
    dataset = CACHE_DIRECTORY / f"base-to-new {name}"
    if not dataset.exists():
        read_split = _read_flowers_split if name == "flowers102" else _read_eurosat_split
        train_examples = read_split(data_directory, "train")
        test_examples = read_split(data_directory, "test")
        _write_dataset(dataset, train_examples, test_examples)
    return {
        "data.path": str(dataset),
        "language.model": CLIP_MODEL,
        "language.prompt": PROMPTS[name],
    }


def _read_flowers_split(data_directory: Path, split: str) -> list[_Example]:
    entries = read_json(data_directory / "publishers/coop/split_zhou_OxfordFlowers.json")[split]
    paths = {path.name: path for path in data_directory.glob("flowers102/images/*/*")}
    return [_Example(paths[file_name], label, name) for file_name, label, name in entries]


def _read_eurosat_split(data_directory: Path, split: str) -> list[_Example]:
    dataset = data_directory / "eurosat"
    table = pd.read_csv(dataset / "split.csv")
    class_names = sorted(path.name for path in dataset.glob("images/*"))
    paths = [dataset / path for path in table.path[table.split == split]]
    return [_Example(path, class_names.index(path.parent.name), path.parent.name) for path in paths]


def _write_dataset(
    output_directory: Path, train_examples: list[_Example], test_examples: list[_Example]
) -> None:
    """Copy every test example, and `_SHOT_COUNT` random training examples of each base class."""
    base_class_count = math.ceil(len({example.label for example in test_examples}) / 2)
    selected = [(example, "test") for example in test_examples]
    label_counts = Counter[int]()
    for index in np.random.default_rng(0).permutation(len(train_examples)):
        example = train_examples[index]
        label_counts[example.label] += 1
        if example.label < base_class_count and label_counts[example.label] <= _SHOT_COUNT:
            selected.append((example, "train"))
    with (
        atomic_directory(output_directory) as temp_directory,
        (temp_directory / "split.csv").open("w", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "split"])
        for example, split in selected:
            relative_path = f"{example.class_name}/{example.path.name}"
            (temp_directory / example.class_name).mkdir(exist_ok=True)
            shutil.copyfile(example.path, temp_directory / relative_path)
            writer.writerow([relative_path, split])

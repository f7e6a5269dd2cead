"""The tasks of the grid: small datasets drawn from cached features."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.runs import Features
from gzsl.config.language import DEFAULT_MODEL
from gzsl.datasets.schema import NAME, TEST, TRAIN, ZERO_SHOT, Classes, Images
from gzsl.encoders.text.prompts import (
    DEFAULT_PROMPT,
    NAME_ONLY_PROMPT,
    fill_prompt,
    select_prompt_subset,
)
from gzsl.encoders.text.tower import TextTower
from gzsl.io.language_files import LanguageFiles

IMBALANCE_RATIO = 20
_POOL_FRACTION = 0.6  # of a class's images that may be labelled; the rest are test images
_MIN_TEST_IMAGES = 4  # of the large class of an imbalanced task
_CODE_PROMPTS = (DEFAULT_PROMPT, "a photo of a {}, a type of product.", NAME_ONLY_PROMPT)


@dataclass(frozen=True)
class FeatureSet:
    """Both encoders' features of a labelled dataset, and the text embeddings of its classes.

    Features are `(rows, width)`, and text embeddings are `(prompts, classes, width)`.
    """

    labels: np.ndarray  # (rows,), class indices
    backbone: np.ndarray
    language: np.ndarray
    name_text: Tensor  # of the real names; the first prompt is that of plain zero-shot
    code_text: Tensor  # of meaningless names


@dataclass(frozen=True)
class Cell:
    """The parameters from which a task is drawn: one cell of the grid."""

    class_count: int | Literal["all"]
    label_count: int | Literal["all", "imbalanced"]  # for each seen class
    unseen_fraction: float
    real_names: bool


def list_cells() -> list[Cell]:
    """Return every cell except those with 2 classes and an unseen third, which rounds to zero."""
    class_counts: tuple[int | Literal["all"], ...] = (2, 3, 5, 10, "all")
    label_counts: tuple[int | Literal["all", "imbalanced"], ...] = (3, 5, "all", "imbalanced")
    axes = product((True, False), (0.0, 1 / 3), class_counts, label_counts)
    return [
        Cell(class_count, label_count, unseen_fraction, real_names)
        for real_names, unseen_fraction, class_count, label_count in axes
        if not (unseen_fraction and class_count == 2)
    ]


def read_feature_sets(directory: Path) -> dict[str, FeatureSet]:
    """Read every .npz file of `directory`; "Small tasks" in docs/accuracy.md has the format."""
    archives = {path.stem: np.load(path) for path in sorted(directory.glob("*.npz"))}
    code_text = _embed_codes(max(len(archive["names"]) for archive in archives.values()))
    feature_sets = {}
    for name, archive in archives.items():
        backbone_key = "dinov2_224" if "dinov2_224" in archive else "dinov2_112"
        name_text = normalize(torch.from_numpy(archive["text"]).float(), dim=2)
        feature_sets[name] = FeatureSet(
            labels=archive["labels"],
            backbone=archive[backbone_key].astype(np.float32),
            language=archive["siglip2"].astype(np.float32),
            name_text=name_text,
            code_text=code_text[:, : name_text.shape[1]],
        )
    return feature_sets


def _embed_codes(code_count: int) -> Tensor:
    """Return the default language model's vectors of `code_count` random part numbers."""
    rng = np.random.default_rng(0)
    letters = list("BCDFGHJKLMNPQRSTVWXZ")
    codes = [
        f"{''.join(rng.choice(letters, 2))}-{rng.integers(1000, 10_000)}" for _ in range(code_count)
    ]
    tower = TextTower(LanguageFiles.find(DEFAULT_MODEL))
    device = torch.device("cpu")
    return torch.stack(
        [tower(fill_prompt(prompt, codes), device, torch.float32) for prompt in _CODE_PROMPTS]
    )


def draw_task(feature_set: FeatureSet, cell: Cell, rng: np.random.Generator) -> Features:
    """Return random classes of `feature_set` in the shape of `cell`, split into train and test."""
    source_classes = rng.permutation(np.unique(feature_set.labels))
    if cell.class_count != "all":
        source_classes = source_classes[: cell.class_count]
    class_count = len(source_classes)
    seen_count = class_count - int(cell.unseen_fraction * class_count + 1e-9)
    class_rows = [
        rng.permutation(np.flatnonzero(feature_set.labels == label)) for label in source_classes
    ]
    large_class = int(np.argmax([len(rows) for rows in class_rows[:seen_count]]))
    small_count = max((len(class_rows[large_class]) - _MIN_TEST_IMAGES) // IMBALANCE_RATIO, 1)
    train_rows = []
    test_rows = []
    for index, rows in enumerate(class_rows):
        pool_size = int(_POOL_FRACTION * len(rows))
        if index >= seen_count:
            label_count = 0
        elif cell.label_count == "imbalanced":
            label_count = small_count * (IMBALANCE_RATIO if index == large_class else 1)
        else:
            label_count = pool_size if cell.label_count == "all" else cell.label_count
        train_rows.append(rows[:label_count])
        test_rows.append(rows[max(pool_size, label_count) :])
    rows = np.concatenate(train_rows + test_rows)
    labels = np.repeat(np.tile(np.arange(class_count), 2), list(map(len, train_rows + test_rows)))
    is_train = np.arange(len(rows)) < sum(map(len, train_rows))

    names = np.array([f"{index:04d}" for index in range(class_count)], object)
    paths = np.array([str(row) for row in rows], object)
    split = np.where(is_train, TRAIN, TEST).astype(object)
    images = Images(paths, names[labels], split, paths, np.zeros(len(rows), int), None)
    language = feature_set.language[rows]
    text = (feature_set.name_text if cell.real_names else feature_set.code_text)[:, source_classes]
    name_vectors = _select_name_vectors(text, language[is_train], labels[is_train])
    no_classes = np.zeros(class_count, bool)
    no_table = np.empty((class_count, 0), np.float32)
    vectors = {NAME: name_vectors, ZERO_SHOT: text[0].numpy()}
    classes = Classes(names, no_classes, no_classes, no_table, {}, vectors)
    return Features(images, classes, feature_set.backbone[rows], language=language)


def _select_name_vectors(text: Tensor, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean vectors of the prompts that the stage `describe` would select."""
    by_prompt = {str(index): vectors[: labels.max() + 1] for index, vectors in enumerate(text)}
    prompts = select_prompt_subset(by_prompt, normalize(torch.from_numpy(features)), labels)
    return normalize(text[[int(prompt) for prompt in prompts]].mean(0)).numpy()

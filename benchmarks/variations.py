"""Variants of a dataset, derived from its features and its class table."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.runs import Features
from gzsl.config.params import load_params
from gzsl.datasets.readers.precomputed_features import build_image_table
from gzsl.datasets.sampling import draw_within_class_ranks
from gzsl.datasets.schema import TEST, TRAIN, Classes
from gzsl.datasets.splits import make_split

_ATTRIBUTES_PER_SENTENCE = 20


def generate_harder_cases(data: Features) -> Iterator[tuple[str, Features]]:
    """Yield the title and the dataset of each row of "Harder cases" in docs/accuracy.md."""
    rng = np.random.default_rng(0)
    classes = data.classes
    labels = classes.index(data.images.label)
    is_test = data.images.split == TEST
    ranks = _draw_ranks_within_split(data, rng)

    seen_classes = rng.choice(np.flatnonzero(~classes.unseen), 7, replace=False)
    unseen_classes = rng.choice(np.flatnonzero(classes.unseen), 3, replace=False)
    is_selected = np.isin(labels, np.concatenate([seen_classes, unseen_classes]))
    yield "10 classes, 3 of them unseen", _select_and_resplit(data, is_selected)

    yield "5 training images a class", _select_and_resplit(data, is_test | (ranks < 5))

    class_sizes = np.exp(rng.uniform(np.log(2), np.log(32), len(classes.name)))
    is_selected = is_test | (ranks < class_sizes[labels])
    yield "2 to 32 training images a class", _select_and_resplit(data, is_selected)

    descriptors = classes.descriptor
    column_scales = 10 ** rng.uniform(-3, 3, descriptors.shape[1])
    descriptor_variants = {
        "binary descriptors (above the column's mean)": descriptors > descriptors.mean(axis=0),
        "columns scaled by 0.001 to 1000": descriptors * column_scales,
    }
    for title, values in descriptor_variants.items():
        yield title, replace(data, classes=replace(classes, descriptor=values.astype(np.float32)))

    yield "simulated: 700 classes, 70 of them unseen", _simulate_dataset(rng)


def limit_training_images(data: Features, max_images: int) -> Features:
    """Return `data` with all test images, and at most `max_images` others of each class."""
    ranks = _draw_ranks_within_split(data, np.random.default_rng(0))
    return _select_and_resplit(data, (data.images.split == TEST) | (ranks < max_images))


def resample_dataset(data: Features, max_classes: int, max_images: int) -> Features:
    """Return up to `max_classes` random classes of up to `max_images` images, with a new split.

    `data` must hold pretrained features, since the new unseen classes are seen classes of `data`.
    """
    rng = np.random.default_rng(0)
    labels = data.classes.index(data.images.label)
    selected_classes = rng.permutation(np.unique(labels))[:max_classes]
    class_mask = np.isin(np.arange(len(data.classes.name)), selected_classes)
    row_mask = class_mask[labels] & (draw_within_class_ranks(labels, rng) < max_images)
    images = replace(data.images.select_rows(row_mask), split=np.full(row_mask.sum(), "", object))
    no_classes = np.zeros(class_mask.sum(), bool)
    classes = replace(data.classes.select_rows(class_mask), unseen=no_classes, withheld=no_classes)
    settings = load_params(changes={"data.seed": 0}).data
    images, classes, _ = make_split(images, classes, False, settings)
    return replace(data.select_rows(row_mask), images=images, classes=classes)


def shuffle_names(data: Features) -> Features:
    """Return `data` with the text embeddings randomly permuted among the classes."""
    permutation = np.random.default_rng(0).permutation(len(data.classes.name))
    shuffled_text = data.classes.select_rows(permutation).text
    return replace(data, classes=replace(data.classes, text=shuffled_text))


def remove_language_model(data: Features) -> Features:
    """Return `data` without the language model's image features and text embeddings."""
    return replace(data, classes=replace(data.classes, text={}, language=None), language=None)


def _draw_ranks_within_split(data: Features, rng: np.random.Generator) -> np.ndarray:
    """Return each image's random rank in its class, ranking test and other images separately."""
    labels = data.classes.index(data.images.label)
    return draw_within_class_ranks(2 * labels + (data.images.split == TEST), rng)


def _select_and_resplit(data: Features, row_mask: np.ndarray) -> Features:
    """Return the images of `row_mask` and their classes, with new validation images."""
    images = data.images.select_rows(row_mask)
    images = replace(images, split=np.where(images.split == TEST, TEST, TRAIN).astype(object))
    classes = data.classes.select_rows(np.isin(data.classes.name, images.label))
    images, classes, _ = make_split(images, classes, True, load_params().data)
    return replace(data.select_rows(row_mask), images=images, classes=classes)


def _simulate_dataset(rng: np.random.Generator) -> Features:
    """Return 700 classes of 20 noisy rows, whose means depend in part on 30 attributes."""
    class_count = 700
    attribute_count = 30
    width = 128
    descriptors = rng.normal(size=(class_count, attribute_count))
    labels = np.repeat(np.arange(class_count), 20)
    explained_means = np.tanh(descriptors @ rng.normal(size=(attribute_count, width)) / 4)
    class_means = explained_means + 0.6 * rng.normal(size=(class_count, width))
    noise = 1.8 * rng.normal(size=(len(labels), width))
    features = (class_means[labels] + noise).astype(np.float32)

    names = np.array([f"{label:03d}" for label in range(class_count)], dtype=object)
    is_unseen = np.arange(class_count) < 70
    is_withheld = np.zeros(class_count, bool)
    classes = Classes(names, is_unseen, is_withheld, descriptors.astype(np.float32), {})
    images = build_image_table(features, names[labels])
    images, classes, _ = make_split(images, classes, True, load_params().data)
    return Features(images, classes, features)


def write_sentence_table(classes: Classes, path: Path) -> None:
    """Write a class table that describes each bird by its strongest attributes, not its name.

    The columns of `classes` must be named as in Caltech-UCSD Birds: `has_wing_color::blue`.
    """
    phrases = []
    for column in classes.recipe["columns"]:
        body_part, value = column["name"].removeprefix("has_").split("::")
        phrases.append(f"{value} {body_part.removesuffix('_color')}".replace("_", " "))
    column_means = classes.descriptor.mean(axis=0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["class", "unseen", "description"])
        for name, unseen, row in zip(classes.name, classes.unseen, classes.descriptor, strict=True):
            strongest_columns = np.sort(np.argsort(column_means - row)[:_ATTRIBUTES_PER_SENTENCE])
            attributes = ", ".join(phrases[index] for index in strongest_columns)
            writer.writerow([name, unseen, f"A bird with {attributes}."])

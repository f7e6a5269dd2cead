"""Edits that take images: resolving class names and paths, and extracting features."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from gzsl.datasets.class_table.class_names import normalize_spelling
from gzsl.datasets.class_table.name_lookup import MISSPELLING_SIMILARITY, partition_names
from gzsl.datasets.schema import sample_pool_indices
from gzsl.datasets.tabular.table import normalize_name
from gzsl.errors import GzslError, format_suggestion
from gzsl.incremental import edits
from gzsl.incremental.descriptions import fit_described_state, read_class_rows
from gzsl.inference.inputs import Sources, convert_to_images
from gzsl.inference.predictor import Predictor
from gzsl.io.discovery import find_input_images
from gzsl.io.images import ImageLike, UnreadableImage
from gzsl.log import logger


def add_images[M: Predictor](model: M, name: str, images: Sources) -> M:
    """Learn from `images`, which may include directories, of the existing or new class `name`.

    A new class's name is embedded if the model has a language model. Otherwise the class is defined
    by its images alone. Raise `GzslError` if there are no images or one is unreadable.
    """
    model.require_exemplars("photographs")  # raises before the slow feature extraction
    features = model.features(list(_expand_directories(images)))
    matches, _ = partition_names([name], model.classes_)
    class_name = matches.get(name)
    extended = model
    if class_name is None:
        class_name = validate_new_name(name, model.classes_)
        suggestion = format_suggestion(class_name, model.classes_, MISSPELLING_SIMILARITY)
        logger.info(f"{class_name!r} is a new class{suggestion}")
        extended = _append_class(model, class_name)
    labels = np.full(len(features), class_name, object)
    return edits.add_labelled_features(extended, labels, features, model)


def _append_class[M: Predictor](model: M, name: str) -> M:
    """Add the unseen class `name`, which has no attributes, without recording an edit."""
    updater, state = model.learning
    if model.classes.language is not None:
        key_header = model.classes.recipe.get("key", "class")
        new_class, _ = read_class_rows(model, [{key_header: name}], redescribe=False)
        return edits.append_classes(model, new_class, fit_described_state(updater, new_class))
    state_fields = {key: torch.zeros_like(values[:1]) for key, values in vars(state).items()}
    state_fields |= {"unseen": torch.tensor([True]), "origin": torch.tensor([-1])}
    new_class = replace(
        model.classes,
        name=np.array([name], object),
        unseen=np.array([True]),
        withheld=np.array([False]),
        descriptor=updater.trained.descriptor.mean(0, keepdims=True),
    )
    return edits.append_classes(model, new_class, replace(state, **state_fields))


def adapt_to_images[M: Predictor](model: M, images: Sources) -> M:
    """Adapt to a sample of the unlabelled `images`, which may include directories.

    Unreadable images are logged and skipped. Raise `GzslError` if none is readable.
    """
    model.require_exemplars("unlabelled images")  # raises before the slow feature extraction
    sources = list(_expand_directories(images))
    indices = np.sort(sample_pool_indices(len(sources), len(model.classes_)))
    pool = [sources[index] for index in indices]
    features = []
    for result in tqdm(model.extractor.iter_features(pool), "extracting", len(pool), delay=2):
        if isinstance(result, UnreadableImage):
            logger.warning(f"unreadable: {result}")
        else:
            features.append(result.feature)
    if not features:
        raise GzslError("none of the images could be read: check the paths and the file formats")
    return edits.adapt_to_pool(model, np.stack(features))


def validate_new_name(name: str, existing_names: np.ndarray) -> str:
    """Return `name` normalised.

    Raise `GzslError` if it is empty or is a spelling variant of one of `existing_names`.
    """
    normalized_name = normalize_name(name)
    if not normalized_name:
        raise GzslError(f"a class needs a name, and {name!r} is empty")
    spelling = normalize_spelling(normalized_name)
    for existing_name in existing_names:
        if normalize_spelling(existing_name) == spelling:
            raise GzslError(f"class {existing_name!r} is in the model already: choose another name")
    return normalized_name


def _expand_directories(images: Sources) -> Iterator[ImageLike]:
    """Yield `images`, with each directory replaced by the image files below it."""
    sources = convert_to_images(images)
    if not sources:
        raise GzslError("no images were given: pass at least one image or directory")
    for source in sources:
        if not (isinstance(source, str | Path) and Path(source).is_dir()):
            yield source
        elif paths := list(find_input_images(Path(source))):
            yield from paths
        else:
            raise GzslError(f"{source} holds no images: give image files or their directory")

"""Edits of a trained model. Each returns a new model of the same type."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gzsl.datasets.schema import Classes, sample_pool_indices
from gzsl.datasets.sentences import Sentences
from gzsl.errors import GzslError, format_truncated_list
from gzsl.incremental.duplicates import find_duplicates
from gzsl.incremental.edit_impact import estimate_edit_impact
from gzsl.incremental.erasure import erase_removed_classes
from gzsl.incremental.transductive import adapt_class_state
from gzsl.inference.class_state import ClassState, EditState
from gzsl.inference.predictor import Predictor
from gzsl.log import logger

_MIN_CLASS_COUNT = 2
_MIN_RECORDED_POOL_GAIN = 0.25  # increase in `pool_known` at which a class is recorded as adapted
_MAX_LOGGED_LOSSES = 8


def add_classes[M: Predictor](
    model: M, new_classes: Classes, new_state: ClassState, sentences: Sentences
) -> M:
    """Add `new_classes`, with their rows `new_state` and their `sentences`, and record the edit."""
    edited = replace(model, sentences=model.sentences | sentences)
    edited = append_classes(edited, new_classes, new_state)
    return _record_edit(model, edited, "add-class", new_classes.name)


def append_classes[M: Predictor](model: M, new_classes: Classes, new_state: ClassState) -> M:
    """Add `new_classes` with their rows `new_state`, and sort by name. No edit is recorded."""
    classes = model.classes.concatenate(new_classes)
    state = model.learning.state.concatenate(new_state)
    return _select_classes(model, classes, state, np.argsort(classes.name))


def replace_descriptions[M: Predictor](
    model: M, new_classes: Classes, new_state: ClassState, sentences: Sentences
) -> M:
    """Replace the descriptions of the classes named in `new_classes`, and record the edit.

    `new_state` holds the weights fitted to the new descriptions. All images keep their effect. For
    a class that was trained as seen, only the text similarity terms change.
    """
    state = model.learning.state
    indices = model.classes.index(new_classes.name)
    old_state = state.select_rows(torch.from_numpy(indices))
    unseen = old_state.unseen
    replacement_state = replace(
        old_state,
        weight=torch.where(unseen[:, None], new_state.weight, old_state.weight),
        bias=torch.where(unseen, new_state.bias, old_state.bias),
        start=torch.where(unseen[:, None], new_state.start, old_state.start),
        described=torch.where(unseen, new_state.described, old_state.described),
    )
    old_classes = model.classes.select_rows(indices)
    replacement_classes = replace(
        new_classes, unseen=old_classes.unseen, withheld=old_classes.withheld
    )
    # The replacements are appended, and then selected in place of the old rows.
    order = np.arange(len(model.classes_))
    order[indices] = len(order) + np.arange(len(indices))
    edited = _replace_state(
        model,
        state.concatenate(replacement_state).select_rows(torch.tensor(order)),
        classes=model.classes.concatenate(replacement_classes).select_rows(order),
        sentences=model.sentences | sentences,
    )
    return _record_edit(model, edited, "describe-class", new_classes.name)


def add_labelled_features[M: Predictor](
    model: M, labels: np.ndarray, features: np.ndarray, before: Predictor
) -> M:
    """Learn from `features` `(n, width)`, skipping duplicates within a class, and record the edit.

    `labels` `(n,)` are class names of `model`. The impact is estimated against `before`, which may
    lack some of those classes. Raise `GzslError` if the model has no exemplar store.
    """
    indices = torch.from_numpy(model.classes.index(labels))
    is_duplicate, other_indices = find_duplicates(
        model.require_exemplars("photographs"),
        model.widths,
        torch.tensor(features, dtype=torch.float32),
        indices,
    )
    duplicate_count = int(is_duplicate.sum())
    if duplicate_count:
        logger.info(f"Skipped {duplicate_count:,} of {len(labels):,} photographs as duplicates.")
    conflicts = other_indices[~is_duplicate & (other_indices >= 0)]
    if len(conflicts):
        other_names = format_truncated_list(model.classes_[conflicts.unique().numpy()])
        logger.warning(
            f"Photographs that the model also holds for {other_names}: {len(conflicts):,}. They "
            "count for both classes. If the earlier label is wrong, repeat that edit or training "
            "without them."
        )
    edited = update_prototypes(model, indices[~is_duplicate], features[~is_duplicate.numpy()])
    counts = {"images": len(labels) - duplicate_count, "duplicates": duplicate_count}
    return _record_edit(before, edited, "add-images", np.unique(labels), **counts)


def update_prototypes[M: Predictor](model: M, labels: torch.Tensor, features: np.ndarray) -> M:
    """Add `features` `(n, width)` to the sums and exemplars of the class indices `labels` `(n,)`.

    Those classes become seen. No edit is recorded.
    """
    exemplars = model.require_exemplars("photographs")
    updater, state = model.learning
    class_count = len(state.bias)
    unit_embeddings = updater.normalize_blocks(model.embed_features(features))
    old_sizes = torch.bincount(exemplars.labels, exemplars.weights, class_count).clamp(min=1)
    new_sizes = old_sizes + torch.bincount(labels, minlength=class_count)
    size_bias_change = updater.size_bias * (1 / new_sizes - 1 / old_sizes)
    state = replace(
        state,
        bias=torch.where(state.unseen, state.bias, state.bias + size_bias_change),
        photo_sum=state.photo_sum.index_add(0, labels, unit_embeddings),
        photo_count=state.photo_count.index_add(0, labels, torch.ones(len(labels))),
    )
    unseen = model.classes.unseen & (state.photo_count == 0).numpy()
    return _replace_state(
        model,
        state,
        classes=replace(model.classes, unseen=unseen),
        memory=exemplars.add_exemplars(torch.tensor(features, dtype=torch.float32), labels),
    )


def adapt_to_pool[M: Predictor](model: M, features: np.ndarray) -> M:
    """Adapt to a sample of the unlabelled `features` `(n, width)`, and record the edit.

    Out-of-distribution rows are excluded. Raise `GzslError` if the model has no exemplar store.
    """
    exemplars = model.require_exemplars("unlabelled images")
    pool = features[sample_pool_indices(len(features), len(model.classes_))]
    is_familiar = model.is_familiar(pool)
    assert is_familiar is not None
    familiar_count = int(is_familiar.sum())
    logger.info(f"{familiar_count:,} of {len(pool):,} unlabelled images are in distribution")
    updater, state = model.learning
    if familiar_count:
        seen_features = exemplars.features[~state.unseen[exemplars.labels]].numpy()
        pool_embeddings = model.embed_features(pool[is_familiar])
        seen_embeddings = model.embed_features(seen_features)
        state = adapt_class_state(updater, state, model.classes, pool_embeddings, seen_embeddings)
    pool_gain = state.pool_known - model.learning.state.pool_known
    adapted_names = model.classes_[(pool_gain >= _MIN_RECORDED_POOL_GAIN).numpy()]
    counts = {"images": len(pool), "familiar": familiar_count}
    return _record_edit(model, _replace_state(model, state), "adapt", adapted_names, **counts)


def remove_classes[M: Predictor](model: M, names: list[str]) -> M:
    """Remove the classes `names`, erase their trained parameters, and record the edit.

    Raise `GzslError` if fewer than two classes would remain.
    """
    retained = np.flatnonzero(~np.isin(model.classes_, names))
    if len(retained) < _MIN_CLASS_COUNT:
        raise GzslError(
            f"a model needs {_MIN_CLASS_COUNT} classes, and {len(retained)} would remain: "
            "remove fewer classes"
        )
    state = model.learning.state
    sentences = {name: values for name, values in model.sentences.items() if name not in names}
    edited = _select_classes(replace(model, sentences=sentences), model.classes, state, retained)
    erased = erase_removed_classes(edited.learning, state)
    edited = replace(edited, experts=dict(erased.updater.members), edited=erased)
    return _record_edit(model, edited, "remove-class", np.unique(names))


def rename_class[M: Predictor](model: M, old_name: str, new_name: str) -> M:
    """Rename the class `old_name` to `new_name`, sort by name, and record the edit."""
    names = np.where(model.classes_ == old_name, new_name, model.classes_)
    sentences = {
        new_name if name == old_name else name: values for name, values in model.sentences.items()
    }
    language = model.classes.language
    if language and "words" in language:
        prompt_names = {
            name: prompt_name
            for name, prompt_name in language["words"].items()
            if name not in (old_name, new_name)
        }
        language = language | {"words": prompt_names}
    classes = replace(model.classes, name=names, language=language)
    edited = _select_classes(
        replace(model, sentences=sentences), classes, model.learning.state, np.argsort(names)
    )
    return _record_edit(model, edited, "rename-class", np.array([old_name]), to=new_name)


def _select_classes[M: Predictor](
    model: M, classes: Classes, state: ClassState, indices: np.ndarray
) -> M:
    """Return `model` with the rows `indices` of `classes` and `state`, and remapped exemplars.

    The leading rows of `classes` and `state` must correspond to the classes of `model`.
    """
    old_indices = torch.from_numpy(indices)
    new_indices = torch.full((len(classes.name),), -1)
    new_indices[old_indices] = torch.arange(len(old_indices))
    return _replace_state(
        model,
        state.select_rows(old_indices),
        classes=classes.select_rows(indices),
        memory=model.memory and model.memory.remap_labels(new_indices),
    )


def _replace_state[M: Predictor](model: M, state: ClassState, **changes: Any) -> M:
    """Return `model` with the per-class `state` and the field values `changes`."""
    return replace(model, edited=EditState(model.learning.updater, state), **changes)


def _record_edit[M: Predictor](
    before: Predictor, after: M, edit_name: str, class_names: np.ndarray, **details: Any
) -> M:
    """Estimate and log the edit's impact, and return `after` with its record appended."""
    losses = estimate_edit_impact(before, after, np.isin(after.classes_, class_names))
    if losses:
        logger.warning(_format_losses(losses, edit_name))
    record = {"edit": edit_name, "classes": class_names.tolist(), **details, "costs": losses}
    return replace(after, edits=(*before.edits, record))


def _format_losses(losses: dict[str, float], edit_name: str) -> str:
    """Format the fraction of images that each class loses, with a remedy."""
    names = list(losses)
    largest = [f"{name!r} about {losses[name]:.0%}" for name in names[:_MAX_LOGGED_LOSSES]]
    sentences = [f"Classes that are likely to lose images: {', '.join(largest)}."]
    if remaining_names := names[_MAX_LOGGED_LOSSES:]:
        sentences.append(f"Also {format_truncated_list(remaining_names)}.")
    sentences.append("To separate them, add images of them or of the class that absorbs them.")
    if edit_name == "adapt":
        sentences.append("This includes the pool's class priors, which `--shares equal` disables.")
    return " ".join(sentences)

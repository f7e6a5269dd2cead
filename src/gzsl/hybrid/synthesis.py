"""Sampling of synthetic features, and their Parquet file."""

from pathlib import Path

import torch
from torch import Tensor

from gzsl.config.synthesize import SynthesisSettings
from gzsl.datasets.schema import Classes
from gzsl.hybrid.models import AnchoredHybrid, Hybrid
from gzsl.io.parquet import read_parquet, write_parquet
from gzsl.runtime.device import fork_seeded_rng

# Features `(n, width)` in the space of `Hybrid.preprocess`, and their sorted class indices `(n,)`.
Synthetic = tuple[Tensor, Tensor]


@torch.no_grad()
def synthesize_features(
    model: Hybrid,
    descriptors: Tensor,
    unseen: Tensor,
    settings: SynthesisSettings,
    seed: int,
    class_mask: Tensor | None = None,
) -> Synthetic:
    """Draw features of the classes in `class_mask` `(classes,)`, by default the `unseen` ones.

    With an anchored model, each feature of an unseen class gets its own centre, drawn about the
    predicted one, so that the softmax learns the uncertainty of that prediction. If the generator's
    plugin is missing, the Gaussian model draws the features in the same way. For a method without a
    generator, the result has no rows.
    """
    class_indices = (unseen if class_mask is None else class_mask).nonzero()[:, 0]
    rows_per_class = min(settings.per_class, max(1, settings.most // max(len(class_indices), 1)))
    labels = class_indices.repeat_interleave(rows_per_class if model.architecture.generator else 0)
    gaussian = model.gaussian
    uses_fallback = model.generator is None
    conditions_are_centres = uses_fallback or isinstance(model, AnchoredHybrid)
    if uses_fallback:
        class_conditions = gaussian.compute_centres(descriptors, unseen)
    else:
        class_conditions = model.compute_conditions(descriptors, unseen)

    features = torch.empty(len(labels), model.width)
    with fork_seeded_rng(seed):
        for chunk in model.iter_chunks(len(labels)):
            chunk_labels = labels[chunk]
            conditions = class_conditions[chunk_labels]
            if conditions_are_centres:
                errors = settings.spread * gaussian.sample_centre_errors(descriptors, chunk_labels)
                is_unseen = unseen[chunk_labels, None]
                conditions = torch.where(is_unseen, conditions + errors, conditions)
            if uses_fallback:
                features[chunk] = model.preprocess_whitened(gaussian.sample(conditions))
            else:
                features[chunk] = model.generate(conditions)
    return features, labels


def synthesize_unseen(
    model: Hybrid, classes: Classes, settings: SynthesisSettings, seed: int
) -> Synthetic:
    """Call `synthesize_features` for the unseen classes of `classes`."""
    descriptors = torch.from_numpy(classes.stack_descriptors())
    unseen = torch.tensor(classes.unseen)
    return synthesize_features(model, descriptors, unseen, settings, seed)


def limit_rows_per_class(synthetic: Synthetic, max_rows: int) -> Synthetic:
    """Return the first `max_rows` rows of each class. The labels must be sorted."""
    features, labels = synthetic
    ranks = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
    mask = ranks < max_rows
    return synthetic if mask.all() else (features[mask], labels[mask])


def write_synthetic(path: Path, synthetic: Synthetic, classes: Classes, model: Hybrid) -> None:
    """Write the features with their class names, and the name of `model`'s space, to `path`."""
    features, labels = synthetic
    columns = {"label": classes.name[labels.numpy()], "features": features.numpy()}
    space = "whitened" if model.architecture.anchor == "gaussian" else "min-max"
    write_parquet(path, columns, {"space": space})


def read_synthetic(path: Path, classes: Classes) -> Synthetic:
    """Read a file that `write_synthetic` wrote, with labels as indices into `classes`."""
    columns, _ = read_parquet(path)
    labels = classes.index(columns["label"])
    return torch.from_numpy(columns["features"]), torch.from_numpy(labels)

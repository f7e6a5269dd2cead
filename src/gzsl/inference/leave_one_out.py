"""Approximate leave-one-out predictions for the training images.

A seen class's weights are close to slope·d + row, where d is the direction of the sum of its
images (see `gzsl.inference.class_state`). An image is left out by subtracting it from that sum.
"""

import numpy as np
import torch

from gzsl.classifiers.linear import iter_row_slices
from gzsl.inference.predictor import Predictor


def predict_leave_one_out(model: Predictor, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the class index `(n,)` that `model` would predict had it not trained on each row.

    `features` `(n, width)` are those of all training images, and `labels` `(n,)` are class indices.
    """
    updater, state = model.learning
    targets = torch.from_numpy(labels)
    row_slices = list(iter_row_slices(len(targets), max(model.head.weight.shape)))
    # The sum of a few-shot class starts from its description.
    sums = torch.where(state.unseen[:, None], state.start, 0)
    for rows in row_slices:
        unit_embeddings = updater.normalize_blocks(model.embed_features(features[rows]))
        sums.index_add_(0, targets[rows], unit_embeddings)
    predicted = np.empty_like(labels)
    for rows in row_slices:
        embeddings = model.embed_features(features[rows])
        shifts = updater.compute_leave_one_out_shifts(sums[targets[rows]], embeddings)
        logits = model.head(embeddings).scatter_add_(1, targets[rows, None], shifts)
        predicted[rows] = logits.argmax(1)
    return predicted

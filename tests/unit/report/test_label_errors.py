"""Leave-one-out margins, and the detection of mislabelled images."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.preprocessing import normalize

from gzsl.datasets.readers.precomputed_features import build_image_table
from gzsl.report.label_errors import compute_leave_one_out_margins, find_label_errors


def generate_clusters(noise, class_sizes=(20,) * 10, width=300, seed=0):
    """Return (features, labels) of Gaussian clusters whose standard deviation is `noise`."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    means = rng.normal(size=(len(class_sizes), width))
    features = means[labels] + noise * rng.normal(size=(len(labels), width))
    return features.astype(np.float32), labels


def create_images(features, labels):
    return build_image_table(features, labels.astype(str).astype(object))


def test_margins_are_those_of_refitting_without_each_row():
    features, labels = generate_clusters(1, (5, 8, 6), width=12)
    nearest_classes, margins = compute_leave_one_out_margins(
        [features[:, :4], features[:, 4:]], torch.tensor(labels)
    )
    normalized = np.hstack([normalize(features[:, :4]), normalize(features[:, 4:])])

    def fit_means_and_scatter(rows):
        means = np.stack([normalized[rows & (labels == label)].mean(0) for label in range(3)])
        residuals = (normalized - means[labels])[rows]
        return means, residuals.T @ residuals

    shrinkage = fit_means_and_scatter(labels >= 0)[1].diagonal().mean() * np.eye(12)
    for row, label in enumerate(labels):
        means, scatter = fit_means_and_scatter(np.arange(len(labels)) != row)
        differences = normalized[row] - means
        distances = (differences @ np.linalg.inv(scatter + shrinkage) * differences).sum(1)
        assert distances[nearest_classes[row]] == np.delete(distances, label).min()
        assert margins[row] == pytest.approx(
            distances[label] - distances[nearest_classes[row]], rel=1e-3
        )


@pytest.mark.parametrize("seed", range(3))
def test_injected_label_errors_are_found_with_fewer_images_than_dimensions(seed):
    features, labels = generate_clusters(1, seed=seed)
    images = create_images(features, labels)
    rows = [3, 50, 120, 199]
    corrupted_labels = images.label.copy()
    corrupted_labels[rows] = ["7", "0", "0", "4"]
    errors = find_label_errors(replace(images, label=corrupted_labels), [features])
    expected = {(images.path[row], images.label[row]) for row in rows}
    assert {(error.path, error.suggested_label) for error in errors} == expected


@pytest.mark.parametrize(("noise", "class_sizes"), [(8, (20,) * 10), (1, (200, 200, 4, 3, 1))])
def test_noisy_or_imbalanced_classes_give_no_label_errors(noise, class_sizes):
    features, labels = generate_clusters(noise, class_sizes)
    assert find_label_errors(create_images(features, labels), [features]) == []


def test_constant_features_give_no_label_errors():
    features, labels = generate_clusters(1, (4, 4))
    assert find_label_errors(create_images(features, labels), [np.ones_like(features)]) == []

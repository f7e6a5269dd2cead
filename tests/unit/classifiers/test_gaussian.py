"""The closed-form Gaussian model."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize
from support import make_toy_features

from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.classifiers.task import Task

X, Y, TRAIN, DESCRIPTORS = make_toy_features()
HYPERPARAMETERS = GaussianHyperparameters(ridge=0.3, error_weight=2, shrinkage=1)


def build_toy_task():
    descriptors = torch.tensor(np.array(list(DESCRIPTORS.values())), dtype=torch.float32)
    rows = torch.tensor(np.flatnonzero(TRAIN))
    return Task(torch.tensor(X), torch.tensor(Y), rows, descriptors, torch.arange(30) >= 24)


def test_predicted_centres_equal_ridge_regression():
    task = build_toy_task()
    model = GaussianStatistics(task).fit(GaussianHyperparameters(ridge=0.3))
    descriptors = model.standardise_descriptors(task.descriptors).numpy()
    ridge = Ridge(alpha=0.3).fit(descriptors[:24], model.centres.numpy())
    centres, _ = model.predict(task.descriptors)
    np.testing.assert_allclose(centres[24:], ridge.predict(descriptors[24:]), atol=1e-4)


def test_uncertainty_equals_the_gaussian_process_posterior():
    task = build_toy_task()
    model = GaussianStatistics(task).fit(HYPERPARAMETERS)
    descriptors = model.standardise_descriptors(task.descriptors).double().numpy()
    kernel = descriptors[:24] @ descriptors[:24].T + 0.3 * np.eye(24)
    cross_kernel = descriptors @ descriptors[:24].T
    explained_variance = np.diag(cross_kernel @ np.linalg.solve(kernel, cross_kernel.T))
    expected = (descriptors**2).sum(1) - explained_variance + 0.3 * (1 + 1 / 24)
    _, uncertainty = model.predict(task.descriptors)
    np.testing.assert_allclose(uncertainty**2, expected, rtol=1e-3)


def test_whitening_includes_the_leave_one_out_residuals():
    task = build_toy_task()
    model = GaussianStatistics(task).fit(HYPERPARAMETERS)
    descriptors = model.standardise_descriptors(task.descriptors).double().numpy()
    features = normalize(X[TRAIN].astype(float))
    means = np.stack([features[Y[TRAIN] == label].mean(0) for label in range(24)])
    deviations = features - means[Y[TRAIN]]
    residuals = means - cross_val_predict(Ridge(alpha=0.3), descriptors[:24], means, cv=24)
    within_covariance = deviations.T @ deviations / len(deviations)
    residual_covariance = residuals.T @ residuals / len(residuals)
    floor = 0.3 * within_covariance.diagonal().mean() + 2 * residual_covariance.diagonal().mean()
    covariance = within_covariance + 2 * residual_covariance + floor * np.eye(24)
    whitened = model.whitening.numpy().T @ covariance @ model.whitening.numpy()
    np.testing.assert_allclose(whitened / whitened[0, 0], np.eye(24), atol=1e-3)


@pytest.mark.parametrize("is_language_encoder", [True, False])
def test_text_prior_predicts_centres_outside_the_seen_span(is_language_encoder):
    """Six seen classes span five of 16 directions, and plain ridge predicts 0 in the others."""
    torch.manual_seed(0)
    text = torch.randn(30, 16)
    labels = torch.arange(3000) % 30
    language = text[labels] + torch.randn(3000, 16) + 5
    features = (
        language if is_language_encoder else language @ torch.linalg.qr(torch.randn(16, 16))[0]
    )
    unseen = torch.arange(30) >= 6
    rows = unseen[labels]

    def compute_accuracy(language):
        task = Task(features, labels, (~rows).nonzero()[:, 0], text, unseen, {"name": 16}, language)
        model = GaussianStatistics(task).fit(GaussianHyperparameters())
        predicted = model.head(text, unseen)(model.embed(features[rows]))[:, 6:].argmax(1) + 6
        return (predicted == labels[rows]).float().mean()

    assert compute_accuracy(language) > compute_accuracy(None) + 0.1


def test_one_class_of_few_wide_features_can_be_sampled():
    torch.manual_seed(0)
    features = torch.randn(3, 768) + 3
    rows = torch.arange(3)
    task = Task(features, 0 * rows, rows, torch.randn(2, 4), torch.tensor([False, True]))
    model = GaussianStatistics(task).fit(GaussianHyperparameters())
    synthetic = model.sample(torch.zeros(2000, 768))
    real = model.whiten(features)
    assert synthetic.square().mean().item() == pytest.approx(real.square().mean().item(), rel=0.1)

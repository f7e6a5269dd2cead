"""Training of the hybrid, its methods, and its synthetic features."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestCentroid
from support import QUICK_OVERRIDES, make_toy_features
from tqdm import tqdm

from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.task import Task
from gzsl.config.hybrid import HybridSettings
from gzsl.config.params import load_params
from gzsl.hybrid import methods
from gzsl.hybrid.objective import Objective
from gzsl.hybrid.synthesis import limit_rows_per_class
from gzsl.hybrid.trainer import init_hybrid, train_hybrid
from gzsl.runtime.checkpoint import NO_RESUME
from gzsl.runtime.device import Runtime, fork_seeded_rng

X, Y, TRAIN, DESCRIPTORS = make_toy_features()


def build_toy_task():
    descriptors = torch.tensor(np.array(list(DESCRIPTORS.values())), dtype=torch.float32)
    rows = torch.tensor(np.flatnonzero(TRAIN))
    return Task(torch.tensor(X), torch.tensor(Y), rows, descriptors, torch.arange(30) >= 24)


def train_toy_hybrid(steps, features=X, **hybrid_settings):
    overrides = {f"hybrid.{name}": value for name, value in hybrid_settings.items()}
    settings = load_params(changes=QUICK_OVERRIDES | overrides | {"hybrid.steps": steps}).hybrid
    task = replace(build_toy_task(), features=torch.tensor(features))
    runtime = Runtime(torch.device("cpu"), torch.float32, 1)
    model, _ = train_hybrid(
        task, GaussianHyperparameters(), settings, 0, runtime, NO_RESUME, tqdm(disable=True)
    )
    return model, task


def test_embedding_learns_what_the_gaussian_model_cannot():
    """A third of each class is mirrored through the origin, and so lies far from its centre."""
    features = (X - X.mean(0)) * np.where(np.arange(len(X)) % 3, 1, -1)[:, None].astype("f")
    held_out = ~TRAIN & (Y < 24)

    def compute_accuracy(steps):
        model, task = train_toy_hybrid(
            steps, features, adversary="none", rate=1e-2, hidden=128, batch_size=128
        )
        embedded = model.embed(task.features).numpy()
        classifier = NearestCentroid().fit(embedded[TRAIN], Y[TRAIN])
        return classifier.score(embedded[held_out], Y[held_out])

    assert compute_accuracy(200) > compute_accuracy(0) + 0.1


def test_generator_learns_what_the_gaussian_model_cannot():
    """Every second class is stretched along one axis, and the Gaussian model has one covariance."""
    stretch = np.where(Y % 2, np.random.default_rng(0).normal(0, 4, len(X)), 0)
    features = X + np.outer(stretch, np.eye(24)[0]).astype("f")

    def compute_std_ratio(steps):
        changes = {"rate": 3e-3, "hidden": 64, "batch_size": 128, "critic_steps": 3}
        model, task = train_toy_hybrid(steps, features, method="generation", **changes)
        conditions = model.compute_conditions(task.descriptors, task.unseen)[:24].repeat(200, 1)
        with fork_seeded_rng(0), torch.no_grad():
            synthetic = model.gaussian.unwhiten(model.generate(conditions))
        class_stds = synthetic.view(200, 24, -1)[..., 0].std(0)
        return class_stds[1::2].mean() / class_stds[::2].mean()

    assert compute_std_ratio(0) < 1.05 < 1.15 < compute_std_ratio(400)


def test_every_configurable_method_is_defined():
    assert set(get_args(HybridSettings.model_fields["method"].annotation)) == set(methods.METHODS)


@pytest.mark.parametrize(
    ("method", "terms"),
    [
        ("embedding", ["L_real"]),
        ("generation", ["V"]),
        ("basic", ["V", "L_real", "L_synth"]),
        ("contrastive", ["V", "L_instance", "L_class"]),
    ],
)
def test_each_method_computes_its_loss_terms(method, terms):
    changes = {
        "hybrid.method": method,
        "hybrid.margin": 100,
    }  # so that every row has a nonzero loss
    task = build_toy_task()
    settings = load_params(changes=changes).hybrid
    model = init_hybrid(task, GaussianHyperparameters(), settings)
    losses = Objective(model, task, settings).terms(
        model.preprocess(task.features[:50]), task.labels[:50]
    )
    assert list(losses) == terms
    if method == "basic":  # L_synth must backpropagate into both networks
        losses["L_synth"].backward()
        assert model.generator.network.out.weight.grad.any()
        assert model.embedding[-1].weight.grad.any()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 9))
def test_row_limit_keeps_the_first_rows_of_each_class(class_sizes, max_rows):
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    ranks = torch.cat([torch.arange(size) for size in class_sizes])
    actual_ranks, actual_labels = limit_rows_per_class((ranks, labels), max_rows)
    assert actual_ranks.tolist() == ranks[ranks < max_rows].tolist()
    assert actual_labels.tolist() == labels[ranks < max_rows].tolist()

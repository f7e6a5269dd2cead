"""The loss functions, compared with their formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import QUICK_OVERRIDES
from torch.nn.functional import normalize

from benchmarks.transcription import Transcription
from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.task import Task
from gzsl.config.params import load_params
from gzsl.hybrid import losses, networks
from gzsl.hybrid.objective import Objective
from gzsl.hybrid.trainer import init_hybrid


def test_adversarial_values():
    real = torch.tensor([0.8, 0.5]).logit()
    synthetic = torch.tensor([0.1, 0.5]).logit()
    assert losses.compute_logistic_value(real, synthetic) == pytest.approx(math.log(0.4 * 0.45) / 2)
    assert losses.compute_wasserstein_value(torch.tensor([3.0, 1]), torch.tensor([0.0, 1])) == 1.5


def test_ranking_worked_example():
    embeddings = torch.tensor([[2.0, 0], [0.5, 0.25]])
    positive = torch.tensor([[1.0, 0]] * 2)
    negative = torch.tensor([[0.0, 1]] * 2)
    assert losses.compute_ranking_loss(embeddings, positive, negative, 1.0) == (0 + 0.75) / 2


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8))
def test_instance_loss_equals_its_formula(labels):
    z = normalize(torch.randn(len(labels), 4, generator=torch.Generator().manual_seed(0)))
    terms = []
    for i, label in enumerate(labels):
        others = [j for j in range(len(labels)) if j != i]
        total = sum(math.exp(z[i] @ z[j] / 0.5) for j in others)
        positive_losses = [
            -math.log(math.exp(z[i] @ z[j] / 0.5) / total) for j in others if labels[j] == label
        ]
        terms += [sum(positive_losses) / len(positive_losses)] if positive_losses else []
    expected = sum(terms) / len(terms) if terms else 0
    actual = losses.compute_instance_loss(3 * z, torch.tensor(labels), 0.5)
    assert actual.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("max_activations", [100, 2**21])
@pytest.mark.parametrize("method_name", ["critic_loss", "terms"])
def test_restructured_losses_equal_the_direct_transcription(
    method_name, max_activations, monkeypatch
):
    monkeypatch.setattr(networks, "_MAX_CHUNK_ACTIVATIONS", max_activations)
    torch.manual_seed(0)
    rows = torch.arange(20)
    changes = {"hybrid.anchor": "none", "hybrid.adversary": "wasserstein"}
    task = Task(torch.rand(20, 6), rows % 5, rows, torch.randn(5, 3), torch.zeros(5, dtype=bool))
    settings = load_params(changes=QUICK_OVERRIDES | changes).hybrid
    model = init_hybrid(task, GaussianHyperparameters(), settings)
    results = []
    for objective_class in (Objective, Transcription):
        torch.manual_seed(1)
        objective = objective_class(model, task, settings)
        values = getattr(objective, method_name)(task.features, task.labels)
        total = sum(values.values()) if method_name == "terms" else values
        weights = list(objective.parameters())
        results.append([values, torch.autograd.grad(total, weights, materialize_grads=True)])
    torch.testing.assert_close(*results)

"""Fitting of the ensemble weights, and selection of the encoders."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gzsl.classifiers.linear import LinearHead
from gzsl.ensemble.calibration import FoldClassifier
from gzsl.ensemble.selection import fit_ensemble
from gzsl.ensemble.weights import EnsembleWeights, fit_ensemble_weights

UNSEEN = torch.arange(20) < 5


def simulate_fold(seed, **signals):
    """Return members whose scores are standard normal noise plus a signal on the true class.

    `signals` gives each member's (unseen, seen) signal, which is also its optimal weight.
    """
    rng = np.random.default_rng(seed)
    labels = torch.tensor(np.r_[rng.integers(5, size=700), rng.integers(5, 20, size=700)])
    members = {}
    for name, (unseen, seen) in signals.items():
        signal = torch.eye(20)[labels] * torch.where(UNSEEN, unseen, seen)
        scores = signal + torch.tensor(rng.normal(size=signal.shape), dtype=torch.float32)
        members[name] = FoldClassifier(
            LinearHead(torch.eye(20), torch.zeros(20), UNSEEN), scores, labels
        )
    return members


def test_fit_recovers_the_optimal_seen_and_unseen_weights():
    folds = [simulate_fold(seed, a=(2.0, 0.0), b=(0.5, 1.5)) for seed in range(3)]
    weights = fit_ensemble_weights(folds, ["a", "b"], None)[0].weights
    assert [*weights["a"], *weights["b"]] == pytest.approx([2, 0, 0.5, 1.5], abs=0.15)


@pytest.mark.parametrize(
    ("backbone", "language", "expected"),
    [
        (0.0, 1.0, ["language", "name"]),
        (1.5, 0.0, ["backbone"]),
        (1.0, 1.0, ["backbone", "language", "name"]),
    ],
)
def test_uninformative_encoder_is_dropped(backbone, language, expected):
    signals = {"backbone": (backbone,) * 2, "language": (language,) * 2, "name": (language,) * 2}
    assert (
        list(fit_ensemble([simulate_fold(seed, **signals) for seed in range(2)]).weights)
        == expected
    )


def test_tuned_backbone_weight_is_fitted_on_its_leakage_free_fold():
    language = {"language": (1.0, 1.0), "name": (1.0, 1.0)}
    folds = [
        simulate_fold(0, backbone=(1.5, 1.5), **language),
        simulate_fold(1, **language),
        simulate_fold(2, **language),
    ]
    assert fit_ensemble(folds).weights["backbone"] == pytest.approx((1.5, 1.5), abs=0.3)


@given(st.integers(0, 100), st.floats(0, 5), st.floats(0, 5), st.floats(-3, 3))
def test_ensemble_head_follows_its_formula(seed, w, v, offset):
    torch.manual_seed(seed)
    heads = {name: LinearHead(torch.randn(20, 3), torch.randn(20), UNSEEN) for name in "ab"}
    embeddings = torch.randn(4, 6)
    member_scores = heads["a"](embeddings[:, :3]), heads["b"](embeddings[:, 3:])
    a, b = (scores - scores[:, ~UNSEEN].mean(1, keepdim=True) for scores in member_scores)
    expected = torch.where(UNSEEN, w * a + b, v * a + 2 * b + offset)
    ensemble = EnsembleWeights(weights={"a": (w, v), "b": (1, 2)}, offset=offset)
    torch.testing.assert_close(ensemble.head(heads)(embeddings), expected, atol=1e-4, rtol=0)


def test_two_classes_are_too_few_to_override_the_text_prior():
    """The backbone scores better on these two classes, which is weak evidence for other classes."""

    def simulate_small_fold(seed):
        labels = torch.arange(8) % 2
        head = LinearHead(torch.eye(2), torch.zeros(2), torch.arange(2) == seed)
        noises = torch.tensor(np.random.default_rng(seed).normal(size=(3, 8, 2))).float()
        signals = {"backbone": 6.0, "language": 0.0, "name": 2.0}
        return {
            name: FoldClassifier(head, signal * torch.eye(2)[labels] + noise, labels)
            for (name, signal), noise in zip(signals.items(), noises, strict=True)
        }

    weights = fit_ensemble([simulate_small_fold(0), simulate_small_fold(1)]).weights
    assert min(weights["name"]) > max(weights.get("backbone", [0]))

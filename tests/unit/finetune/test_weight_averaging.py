"""The decision after a trial, the candidates' averaging weights, and the averaged encoder."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import create_random_backbone

from gzsl.finetune.weight_averaging import (
    average_encoders,
    compute_averaging_weights,
    is_trial_successful,
)
from gzsl.metrics.accuracy import SeenUnseenMargins, compute_best_h
from gzsl.metrics.bootstrap import compute_win_probabilities

LABELS = np.arange(800) % 40
UNSEEN_MASK = LABELS < 10


def make_margins(error_mask):
    margins = np.where(UNSEEN_MASK, -1.0, 1.0)
    return SeenUnseenMargins.from_labels(margins, UNSEEN_MASK, ~error_mask, LABELS)


def make_margins_with_errors_in(*class_indices):
    return make_margins(np.isin(LABELS, class_indices))


@pytest.mark.parametrize(
    ("ausuc_before", "ausuc_after", "min_gain", "expected"),
    [
        (80, 83, 1, False),
        (79.7, 85.6, 1, False),
        (75, 90, 1, True),
        (40, 43, 1, True),
        (40, 40, 1, False),
        (97, 99, 1, True),
        (90, 10, -100, True),
    ],
)
def test_trial_needs_a_sufficient_gain(ausuc_before, ausuc_after, min_gain, expected):
    assert is_trial_successful(ausuc_before, ausuc_after, min_gain) == expected


def test_clearly_best_candidate_has_probability_one():
    rng = np.random.default_rng(0)
    candidates = [make_margins(rng.random(800) < error_rate) for error_rate in (0.4, 0.1, 0.3)]
    assert compute_win_probabilities(candidates, LABELS, compute_best_h).tolist() == [0, 1, 0]


def test_one_class_is_weak_evidence_regardless_of_its_image_count():
    candidates = [make_margins_with_errors_in(0, 1), make_margins_with_errors_in(2, 3, 4)]
    probabilities = compute_win_probabilities(candidates, LABELS, compute_best_h)
    assert probabilities[0] == pytest.approx(11 / 16, abs=0.12)  # P(Gamma(2) < Gamma(3))


@given(st.integers(0, 100), st.integers(1, 4))
def test_equal_candidates_have_equal_probabilities(seed, candidate_count):
    margins = make_margins(np.random.default_rng(seed).random(800) < 0.2)
    probabilities = compute_win_probabilities([margins] * candidate_count, LABELS, compute_best_h)
    assert probabilities == pytest.approx(1 / candidate_count)


def test_tuned_weights_must_win_by_min_gain():
    margins_by_name = {
        "pretrained": make_margins_with_errors_in(0, 1),  # H 88.9
        "highres": make_margins_with_errors_in(2),  # H 94.7
    }
    assert compute_averaging_weights(margins_by_name, LABELS, 6.0) == {"pretrained": 1.0}
    assert compute_averaging_weights(margins_by_name, LABELS, -100.0) == {"highres": 1.0}
    averaging_weights = compute_averaging_weights(margins_by_name, LABELS, 1.0)
    assert 0.1 < averaging_weights["pretrained"] < averaging_weights["highres"]
    assert sum(averaging_weights.values()) == pytest.approx(1)


def test_averaged_encoder_is_the_weighted_mean(tmp_path):
    encoders = [create_random_backbone("test_resnet", tmp_path) for _ in range(3)]
    with torch.no_grad():
        for offset, encoder in enumerate(encoders):
            for parameter in encoder.parameters():
                parameter += offset
    averaged = average_encoders(encoders, [0.5, 0.3, 0.2])
    expected = [parameter + 0.7 for parameter in encoders[0].parameters()]
    torch.testing.assert_close(list(averaged.parameters()), expected)
    assert all(map(torch.equal, averaged.buffers(), encoders[0].buffers(), strict=True))

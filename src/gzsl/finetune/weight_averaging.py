"""Selection and averaging of the pretrained and the fine-tuned weights."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from gzsl.encoders.base import Encoder
from gzsl.metrics.accuracy import SeenUnseenMargins, compute_best_h
from gzsl.metrics.bootstrap import compute_win_probabilities

PRETRAINED = "pretrained"
_STRONG_AUSUC = 70


def is_trial_successful(ausuc_before: float, ausuc_after: float, min_gain: float) -> bool:
    """Return whether a short training run raised the AUSUC, in percent, enough to continue.

    The required gain is `min_gain`, plus `(100 - ausuc_before) / 3` if `ausuc_before` is at least
    70. Strong features gain a few points from brief training and lose them with more, whereas weak
    features continue to improve.
    """
    extra_gain = (100 - ausuc_before) / 3 if ausuc_before >= _STRONG_AUSUC else 0
    return ausuc_after - ausuc_before >= min_gain + extra_gain


def compute_averaging_weights(
    margins_by_name: Mapping[str, SeenUnseenMargins], labels: np.ndarray, min_gain: float
) -> dict[str, float]:
    """Return each candidate's bootstrap probability of having the best H, omitting zeros.

    Args:
        margins_by_name: The validation margins of each candidate, including `PRETRAINED`.
        labels: The class indices of the validation images, `(rows,)`.
        min_gain: A bonus on the H of `PRETRAINED`, which gets weight 1 if it then ranks first.
    """
    tuned_scores = [
        compute_best_h(margins) for name, margins in margins_by_name.items() if name != PRETRAINED
    ]
    if max(tuned_scores, default=-np.inf) < compute_best_h(margins_by_name[PRETRAINED]) + min_gain:
        return {PRETRAINED: 1.0}
    bonuses = [min_gain if name == PRETRAINED else 0.0 for name in margins_by_name]
    probabilities = compute_win_probabilities(
        list(margins_by_name.values()), labels, compute_best_h, bonuses
    )
    return {
        name: probability
        for name, probability in zip(margins_by_name, probabilities.tolist(), strict=True)
        if probability
    }


def average_encoders(encoders: Sequence[Encoder], weights: Sequence[float]) -> Encoder:
    """Return a new encoder with the weighted mean of the states of `encoders`.

    `weights` sum to 1. The mean is computed as θ₀ + Σᵢ wᵢ (θᵢ − θ₀), so entries that are equal in
    all encoders are preserved exactly. The result counts as tuned if any of `encoders` is.
    """
    base_state, *other_states = (encoder.state_dict() for encoder in encoders)
    averaged = copy.deepcopy(encoders[0])
    averaged.spec = max((encoder.spec for encoder in encoders), key=lambda spec: spec.tuned)
    for key, tensor in averaged.state_dict().items():
        if tensor.is_floating_point():
            deltas = (
                weight * (state[key] - base_state[key])
                for weight, state in zip(weights[1:], other_states, strict=True)
            )
            tensor.copy_(sum(deltas, base_state[key]))
    return averaged

"""The loss functions of CE-GZSL (Han et al. 2021), which all return a scalar.

B is the batch size, S the number of seen classes, d the feature width and k the descriptor width.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid, normalize


def compute_logistic_value(real_scores: Tensor, synthetic_scores: Tensor) -> Tensor:
    """Return V = E[log D(x, a)] + E[log(1 - D(x̃, a))], with D the sigmoid of the `(B,)` scores."""
    return logsigmoid(real_scores).mean() + logsigmoid(-synthetic_scores).mean()


def compute_wasserstein_value(real_scores: Tensor, synthetic_scores: Tensor) -> Tensor:
    """Return V = E[D(x, a)] - E[D(x̃, a)], with D the `(B,)` scores."""
    return real_scores.mean() - synthetic_scores.mean()


def compute_gradient_penalty(gradients: Tensor) -> Tensor:
    """Return E[(‖∇D(x̂, a)‖ - 1)²], from the `(B, d)` gradients at points x̂ between x and x̃."""
    penalty: Tensor = (gradients.norm(dim=1) - 1).square().mean()
    return penalty


def compute_ranking_loss(
    embeddings: Tensor, positive: Tensor, negative: Tensor, margin: float
) -> Tensor:
    """Return L_real or L_synth = E[max(0, Δ - aᵀE(x) + a'ᵀE(x))], with Δ the `margin`.

    E(x) is `embeddings`, a is `positive` (the true class's descriptor) and a' is `negative`
    (another class's descriptor). All have shape `(B, k)`.
    """
    return (margin - (embeddings * (positive - negative)).sum(1)).relu().mean()


def compute_instance_loss(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return L_instance = E_i E_{p of i's class} [-log(exp(zᵢ·z_p/τ) / Σ_{j≠i} exp(zᵢ·z_j/τ))].

    z is `projections` `(B, h)` scaled to unit length, and `labels` is `(B,)`. Rows without a
    positive p in the batch are excluded from the mean.
    """
    z = normalize(projections)
    diagonal = torch.eye(len(z), dtype=torch.bool, device=z.device)
    log_probabilities = (z @ z.T / temperature).masked_fill(diagonal, -1e9).log_softmax(1)
    is_positive = (labels[:, None] == labels) & ~diagonal
    positive_counts = is_positive.sum(1)
    row_losses = -(log_probabilities * is_positive).sum(1) / positive_counts.clamp(min=1)
    return row_losses.sum() / (positive_counts > 0).sum().clamp(min=1)


def compute_class_loss(scores: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return L_class = E[-log(exp(F(h, a)/τ) / Σ_s exp(F(h, a_s)/τ))].

    `scores` `(B, S)` holds the comparator's outputs F, and `labels` `(B,)` each row's true column.
    """
    return cross_entropy(scores / temperature, labels)

"""Training of the final softmax classifier over all classes."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gzsl.classifiers.linear import LinearHead
from gzsl.config.train_classifier import ClassifierSettings
from gzsl.datasets.sampling import BalancedSampler
from gzsl.runtime.checkpoint import ResumeDir
from gzsl.runtime.training_loop import TrainingLoop

# Adam moves each parameter by about the learning rate, and a class has one bias but many weights.
_BIAS_LEARNING_RATE_FACTOR = 6


def train_softmax(
    initial_head: LinearHead,
    embeddings: Tensor,
    labels: Tensor,
    settings: ClassifierSettings,
    resume: ResumeDir,
) -> LinearHead:
    """Minimize the cross-entropy on class-balanced batches, starting from `initial_head`.

    `embeddings` is `(n, width)` and `labels` `(n,)`. The learning rate is constant for the first
    half of the steps, and then decays linearly to 0. Raise `GzslError` if the loss diverges.
    """
    weight = initial_head.weight.clone().requires_grad_()
    bias = initial_head.bias.clone().requires_grad_()
    head = LinearHead(weight, bias, initial_head.unseen)
    sampler = BalancedSampler(labels)
    parameter_groups: list[dict] = [
        {"params": [weight]},
        {"params": [bias], "lr": _BIAS_LEARNING_RATE_FACTOR * settings.rate},
    ]
    optimizer = torch.optim.Adam(parameter_groups, settings.rate, fused=True)

    def compute_rate_factor(step: int) -> float:
        return min(1, 2 * (1 - step / settings.steps))

    loop = TrainingLoop(
        [optimizer], settings.steps, "train_classifier.rate", resume, compute_rate_factor
    )
    with torch.enable_grad():
        for _ in loop.remaining:
            rows = sampler(settings.batch_size)
            scores = head(embeddings[rows].float())
            loss = cross_entropy(scores / settings.temperature, labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loop.advance({"loss": loss})
    return LinearHead(weight.detach(), bias.detach(), initial_head.unseen)


def interpolate_heads(start: LinearHead, end: LinearHead, fraction: float) -> LinearHead:
    """Return the head with the parameters `start + fraction * (end - start)`."""
    weight = start.weight.lerp(end.weight, fraction)
    bias = start.bias.lerp(end.bias, fraction)
    return LinearHead(weight, bias, end.unseen)

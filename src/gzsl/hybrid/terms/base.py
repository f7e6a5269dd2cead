"""The base classes of loss terms, and the batch that they receive."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from gzsl.config.hybrid import HybridSettings
from gzsl.hybrid.models import Hybrid


@dataclass
class Batch:
    """B real features from S seen classes. Derived tensors are computed lazily and cached."""

    model: Hybrid
    real: Tensor  # x, (B, width), the output of `Hybrid.preprocess`
    labels: Tensor  # (B,), indices into `conditions` and `descriptors`
    conditions: Tensor  # (S, condition width): the class input of the generator and the critic
    descriptors: Tensor  # a, (S, descriptor width), of unit length
    feedback: float  # the fraction of the gradient of `embedded` that reaches the generator
    trains_generator: bool  # whether `synthetic` is computed with gradients

    @cached_property
    def synthetic(self) -> Tensor:
        """The features x̃ = G(a, ε) `(B, width)`, one of the class of each real feature."""
        with torch.set_grad_enabled(self.trains_generator):
            return self.model.generate(self.conditions[self.labels])

    @cached_property
    def embedded(self) -> Tensor:
        """The embeddings `(2B, embedded width)`: E(x), followed by E(x̃)."""
        # This has the value of `synthetic`, with its gradient multiplied by `feedback`.
        synthetic = self.synthetic.detach().lerp(self.synthetic, self.feedback)
        return self.model.map(torch.cat([self.real, synthetic]))


class Term(nn.Module):
    """A loss term. Its submodules are trained together with the hybrid."""

    def __init__(self, model: Hybrid, settings: HybridSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, batch: Batch) -> Tensor:
        """Return the scalar loss to minimize on `batch`."""
        raise NotImplementedError


class AdversarialTerm(Term):
    """A term whose submodules minimize `critic_loss` instead, in separate optimizer steps."""

    def critic_loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss of the submodules, by default the negative of `forward`."""
        return -self.forward(batch)

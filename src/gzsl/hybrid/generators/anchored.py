"""The default generator: a sample of the Gaussian model plus a learned residual."""

import torch
from torch import Tensor, nn

from gzsl.hybrid.models import Hybrid
from gzsl.hybrid.networks import PairNet, zero_init

_RESIDUAL_SCALE = 0.3  # keeps the residual from changing faster than the critic can adapt


class Generator(nn.Module):
    """x̃ = c + ε·Σ^½ + 0.3·MLP([ε, c]), with class centre c and within-class covariance Σ."""

    within_root: Tensor  # Σ^½, (width, width)

    def __init__(self, model: Hybrid) -> None:
        super().__init__()
        self.network = PairNet(model.width, model.width, model.architecture.hidden, model.width)
        zero_init(self.network.out)
        self.register_buffer("within_root", model.gaussian.within_root, persistent=False)

    def forward(self, conditions: Tensor) -> Tensor:
        """Draw a whitened feature `(n, width)` about each centre in `conditions` `(n, width)`."""
        noise = torch.randn_like(conditions)
        residual: Tensor = self.network(noise, conditions)
        return conditions + noise @ self.within_root + _RESIDUAL_SCALE * residual

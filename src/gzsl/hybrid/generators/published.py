"""The generator of CE-GZSL (Han et al. 2021)."""

import torch
from torch import Tensor, nn

from gzsl.hybrid.models import Hybrid
from gzsl.hybrid.networks import PairNet


class Generator(nn.Module):
    """x̃ = ReLU(MLP([ε, a])), where the noise ε has the width of the descriptor a."""

    def __init__(self, model: Hybrid) -> None:
        super().__init__()
        noise_width = model.condition_width
        self.network = PairNet(
            noise_width, model.condition_width, model.architecture.hidden, model.width
        )

    def forward(self, conditions: Tensor) -> Tensor:
        """Draw a min-max scaled feature `(n, width)` for each descriptor in `conditions`."""
        synthetic: Tensor = self.network(torch.randn_like(conditions), conditions)
        return synthetic.relu()

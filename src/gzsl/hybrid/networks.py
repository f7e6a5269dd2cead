"""The building blocks of the generator, the critic, the embedding and the comparator."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu
from torch.utils.checkpoint import checkpoint

NEGATIVE_SLOPE = 0.2  # the negative slope of every leaky ReLU
_MAX_CHUNK_ACTIVATIONS = 2**21  # hidden activations in one chunk of `score_all_pairs`


class PairNet(nn.Module):
    """An MLP with one hidden layer on the concatenation [x, c], computed as W_x·x + W_c·c.

    With separate matrices, a condition c is projected once for all x that it is paired with. The
    attribute names are stored keys.
    """

    def __init__(
        self, input_width: int, condition_width: int, hidden_width: int, output_width: int
    ) -> None:
        super().__init__()
        self.from_x = nn.Linear(input_width, hidden_width)
        self.from_c = nn.Linear(condition_width, hidden_width, bias=False)
        self.out = nn.Linear(hidden_width, output_width)

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        """Return `(..., output_width)`, broadcasting the leading dimensions of the arguments."""
        return self._compute_output(self.from_x(x), self.from_c(conditions))

    def score_all_pairs(self, x: Tensor, conditions: Tensor) -> Tensor:
        """Return the scalar output for every pair of rows, `(len(x), len(conditions))`.

        On a CPU, `x` is processed in chunks with activation checkpointing, so that the activations
        of a chunk stay in the processor's cache.
        """
        projected_x = self.from_x(x)[:, None]
        projected_conditions = self.from_c(conditions)
        activations_per_row = projected_conditions.numel()
        if not x.is_cpu or len(x) * activations_per_row <= _MAX_CHUNK_ACTIVATIONS:
            return self._compute_output(projected_x, projected_conditions)[..., 0]
        outputs = [
            checkpoint(self._compute_output, chunk, projected_conditions, use_reentrant=False)
            for chunk in projected_x.split(max(1, _MAX_CHUNK_ACTIVATIONS // activations_per_row))
        ]
        return torch.cat(outputs)[..., 0]

    def compute_input_gradients(self, x: Tensor, conditions: Tensor) -> Tensor:
        """Return the gradient `(n, input_width)` of the scalar output with respect to `x`.

        The closed form is differentiable in the weights without a double backward pass.
        """
        with torch.no_grad():
            preactivations = self.from_x(x) + self.from_c(conditions)
            derivatives = torch.where(preactivations > 0, 1.0, NEGATIVE_SLOPE)
        return ((derivatives * self.out.weight) @ self.from_x.weight).float()

    def _compute_output(self, projected_x: Tensor, projected_conditions: Tensor) -> Tensor:
        hidden = leaky_relu(projected_x + projected_conditions, NEGATIVE_SLOPE, inplace=True)
        output: Tensor = self.out(hidden)
        return output.float()


def build_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Return an MLP with one hidden layer and a leaky ReLU."""
    return nn.Sequential(
        nn.Linear(input_width, hidden_width),
        nn.LeakyReLU(NEGATIVE_SLOPE),
        nn.Linear(hidden_width, output_width),
    )


def zero_init(layer: nn.Module) -> None:
    """Set the parameters of an output `layer` to 0, so that a residual branch starts at 0."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)

"""Wrappers of all private torch operators that gzsl uses.

The oneDNN operators are absent from some builds of torch, so their availability is checked.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _supports_weight_packing() -> bool:
    operator_names = ("_reorder_linear_weight", "_linear_pointwise")
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in operator_names
    )


class _PackedLinear(nn.Module):
    """A bf16 linear layer whose weight is reordered for oneDNN once, instead of on every call."""

    def __init__(self, layer: nn.Linear, row_count: int, gelu: nn.GELU | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.bfloat16(), row_count)
        self.bias = layer.bias
        # The name, scalar arguments and algorithm of the activation that oneDNN fuses.
        self.post_op: tuple[str, list[float], str] = (
            ("none", [], "") if gelu is None else ("gelu", [], gelu.approximate)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.weight, self.bias, *self.post_op
        )
        return outputs


def build_fast_linear(layer: nn.Linear, row_count: int, gelu: nn.GELU | None = None) -> nn.Module:
    """Return a module that computes `gelu(layer(x))`, or `layer(x)`, for bf16 inference on a CPU.

    The weight layout is optimized for inputs of about `row_count` rows. Without oneDNN, the
    original modules are used.
    """
    if _supports_weight_packing():
        return _PackedLinear(layer, row_count, gelu)
    return layer if gelu is None else nn.Sequential(layer, gelu)


def supports_int8() -> bool:
    """Return whether this CPU and this build of torch can run `Int8MatMul`."""
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.onednn, f"qlinear_{name}") for name in ("prepack", "pointwise"))
    )


class Int8MatMul:
    """The product `(inputs @ weight.T) * scales` of uint8 inputs and int8 weights, as fp32."""

    def __init__(self, weight: Tensor, scales: Tensor, row_count: int) -> None:
        """Pack `weight` `(out, in)`, with `scales` `(out,)`, for about `row_count` input rows."""
        self.packed_weight = torch.ops.onednn.qlinear_prepack(weight, [row_count, weight.shape[1]])
        self.scales = scales
        self.zero_points = torch.zeros_like(scales, dtype=torch.long)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the product `(..., out)` for `inputs` `(..., in)`."""
        weight = self.packed_weight, self.scales, self.zero_points
        # The inputs and the outputs have scale 1 and zero point 0. There is no bias or activation.
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, 0, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return outputs


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of `sources` into the corresponding target, with one kernel launch on a GPU."""
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Add each of `sources` to the corresponding target, with one kernel launch on a GPU."""
    torch._foreach_add_(list(targets), list(sources))

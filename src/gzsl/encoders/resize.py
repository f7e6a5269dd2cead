"""An encoder's crop and resize as tensor operations, for an ONNX graph with dynamic image sizes."""

import torch
from torch import Tensor

from gzsl.encoders.base import EncoderSpec
from gzsl.errors import GzslError


def _evaluate_bicubic_kernel(distance: Tensor) -> Tensor:
    """Return Keys' cubic convolution kernel with a = −0.5, for `distance` ≥ 0."""
    inner = (1.5 * distance - 2.5) * distance.square() + 1
    outer = -0.5 * (distance - 1) * (distance - 2).square()
    return torch.where(distance < 1, inner, torch.where(distance < 2, outer, 0))


def _evaluate_bilinear_kernel(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


_KERNELS = {"bicubic": _evaluate_bicubic_kernel, "bilinear": _evaluate_bilinear_kernel}


def preprocess_batch(pixels: Tensor, spec: EncoderSpec) -> Tensor:
    """Return the equivalent of `Encoder.preprocess` for a batch, as floats.

    `pixels` are uint8 `(batch, height, width, 3)`, and the result is `(batch, size, size, 3)`. As
    in Pillow, each axis is resampled separately and rounded to integers. Raise `GzslError` if
    `spec.interpolation` is neither bicubic nor bilinear.
    """
    if spec.interpolation not in _KERNELS:
        raise GzslError(
            f"{spec.name} uses interpolation={spec.interpolation!r}, which cannot be exported: "
            "train with an encoder that uses 'bicubic' or 'bilinear'"
        )
    row_centers = torch.arange(pixels.shape[1]) + 0.5
    column_centers = torch.arange(pixels.shape[2]) + 0.5
    shorter_side = torch.minimum(row_centers[-1], column_centers[-1]) + 0.5
    images = pixels.permute(0, 3, 1, 2).float()
    column_weights = _build_resampling_matrix(column_centers, shorter_side, spec)
    images = _round_to_uint8_range(images @ column_weights.T)
    row_weights = _build_resampling_matrix(row_centers, shorter_side, spec)
    images = _round_to_uint8_range(row_weights @ images)
    return images.permute(0, 2, 3, 1)


def _round_to_uint8_range(values: Tensor) -> Tensor:
    """Round half up, as Pillow does, and clamp to [0, 255]. `Tensor.round` rounds half to even."""
    return (values + 0.5).floor().clamp(0, 255)


def _build_resampling_matrix(centers: Tensor, shorter_side: Tensor, spec: EncoderSpec) -> Tensor:
    """Return the weights `(size, side)` that resample an axis with pixel `centers` `(side,)`."""
    side = centers[-1] + 0.5
    region = torch.maximum(shorter_side, spec.least_kept * side)
    stride = region / spec.size
    output_centers = (side - region) / 2 + (torch.arange(spec.size) + 0.5) * stride
    distances = (centers - output_centers[:, None]).abs() / stride.clamp(min=1)
    weights = _KERNELS[spec.interpolation](distances)
    return weights / weights.sum(1, keepdim=True)

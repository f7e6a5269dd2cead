"""Dynamic int8 quantization of the linear layers in a frozen ViT's blocks, for x86 CPUs."""

from collections.abc import Iterator

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, interpolate

from gzsl.encoders.base import Encoder
from gzsl.runtime.operators import Int8MatMul

_MIN_LAYER_WIDTH = 384  # narrower layers gain little speed and lose more accuracy
_OUTLIER_CHANNEL_COUNT = 30  # input channels that stay in floating point
_INPUT_STEP_COUNT = 254  # across a token's range, which leaves one for rounding the zero point
_MAX_WEIGHT_PAIR_SUM = 127  # see `_compute_weight_scales`
_MIN_COSINE_SIMILARITY = 0.99  # between the int8 and fp32 features of the calibration image
# The noise in the calibration image: (cells per side, upsampling mode, amplitude).
_NOISE_OCTAVES = ((3, "bicubic", 45), (7, "nearest", 27), (23, "bicubic", 18), (97, "bicubic", 7))


class Int8Linear(nn.Module):
    """A linear layer with int8 weights, whose input is quantized to uint8 for each token.

    A token is represented as x ≈ scale · (q − zero_point), with q in uint8. A few channels of a
    ViT are hundreds of times larger than the others and would take up the whole range. They stay
    in floating point, in one small product that also adds the zero-point correction and the bias
    (the mixed-precision decomposition of Dettmers et al.).

    Args:
        layer: The fp32 layer to quantize.
        input_abs_max: The largest magnitude of each input channel, `(in_features,)`.
        batch_token_count: The expected number of input rows, for which the weight is prepacked.
    """

    def __init__(self, layer: nn.Linear, input_abs_max: Tensor, batch_token_count: int) -> None:
        super().__init__()
        weight = layer.weight
        channel_magnitudes = input_abs_max * weight.abs().amax(0)
        self.outlier_indices = channel_magnitudes.topk(_OUTLIER_CHANNEL_COUNT).indices
        self.inlier_mask = torch.ones(layer.in_features).index_fill_(0, self.outlier_indices, 0)
        inlier_weight = weight * self.inlier_mask
        scales = _compute_weight_scales(inlier_weight)
        quantized_weight = inlier_weight.div_(scales[:, None]).round_()
        self.int8_matmul = Int8MatMul(quantized_weight.to(torch.int8), scales, batch_token_count)
        outlier_weight = weight[:, self.outlier_indices].T
        zero_point_weight = -quantized_weight.sum(1) * scales
        bias = torch.zeros_like(scales) if layer.bias is None else layer.bias
        self.float_weight = torch.vstack([outlier_weight, zero_point_weight, bias])

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` `(..., in_features)` to `(..., out_features)` of the same dtype."""
        tokens = inputs.flatten(0, -2)
        inliers = tokens * self.inlier_mask
        minimum = inliers.amin(1, keepdim=True)
        scale = (inliers.amax(1, keepdim=True) - minimum).clamp_(min=1e-20) / _INPUT_STEP_COUNT
        zero_point = (-minimum / scale).ceil_()
        # Converting through int16 is four times as fast as converting directly to uint8.
        quantized = inliers.mul_(1 / scale).add_(zero_point + 0.5).to(torch.int16).to(torch.uint8)
        outliers = tokens.index_select(1, self.outlier_indices)
        float_inputs = torch.cat([outliers, zero_point * scale, torch.ones_like(zero_point)], 1)
        outputs = self.int8_matmul(quantized).mul_(scale).addmm_(float_inputs, self.float_weight)
        return outputs.unflatten(0, inputs.shape[:-1]).to(inputs.dtype)


def _compute_weight_scales(weight: Tensor) -> Tensor:
    """Return the quantization scale of each row of `weight`, `(out_features,)`.

    Without VNNI, the uint8 products of two adjacent weights are summed in int16. The scale bounds
    the sum of each pair as well as each weight, so that this cannot overflow.
    """
    pair_sums = weight[:, 0::2] + weight[:, 1::2]
    abs_max = torch.maximum(weight.abs().amax(1), pair_sums.abs().amax(1))
    return abs_max.clamp(min=1e-20) / _MAX_WEIGHT_PAIR_SUM


@torch.no_grad()
def quantize_encoder(encoder: Encoder, batch_token_count: int) -> bool:
    """Quantize a frozen fp32 `encoder` in place, for batches of about `batch_token_count` tokens.

    Outlier channels are found on a synthetic image, so no feature depends on the other images of
    a dataset. Return False and leave `encoder` unchanged if it has no suitable layer, or if
    quantization changes the feature of that image too much.
    """
    layers = list(_find_quantizable_layers(encoder))
    if not layers:
        return False
    input_abs_max: dict[nn.Module, Tensor] = {}

    def record_input_range(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        input_abs_max[layer] = inputs[0].flatten(0, -2).abs().amax(0)

    hooks = [layer.register_forward_pre_hook(record_input_range) for _, _, layer in layers]
    image = draw_calibration_image(encoder.spec.size)
    reference_feature = encoder(image)
    for hook in hooks:
        hook.remove()
    for parent, name, layer in layers:
        if layer in input_abs_max:  # some blocks use a layer's weight without calling the layer
            setattr(parent, name, Int8Linear(layer, input_abs_max[layer], batch_token_count))
    if cosine_similarity(encoder(image), reference_feature) >= _MIN_COSINE_SIMILARITY:
        return True
    for parent, name, layer in layers:
        setattr(parent, name, layer)
    return False


def _find_quantizable_layers(network: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
    """Yield `(parent, attribute name, layer)` for the ViT blocks' layers that suit int8."""
    for block in network.modules():
        if type(block) is not Block:
            continue
        for parent in (block.attn, block.mlp):
            for name, layer in parent.named_children():
                if type(layer) is nn.Linear and all(
                    width >= _MIN_LAYER_WIDTH and width % 2 == 0 for width in layer.weight.shape
                ):
                    yield parent, name, layer


def draw_calibration_image(size: int) -> Tensor:
    """Return a fixed uint8 image `(1, size, size, 3)`: multi-scale noise below a white band."""
    generator = torch.Generator().manual_seed(0)
    image = torch.full((1, 3, size, size), 128.0)
    for cell_count, mode, amplitude in _NOISE_OCTAVES:
        gray_noise = torch.randn(1, 1, cell_count, cell_count, generator=generator)
        color_noise = torch.randn(1, 3, cell_count, cell_count, generator=generator)
        image += amplitude * interpolate(gray_noise + color_noise / 2, size, mode=mode)
    image[:, :, : size // 4] = 255
    return image.clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)

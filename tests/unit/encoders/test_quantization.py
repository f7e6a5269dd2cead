"""Int8 features are close to the fp32 ones, and independent of the other images in a batch."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import create_random_backbone
from torch.nn.functional import cosine_similarity

from gzsl.config.params import load_params
from gzsl.encoders import quantization
from gzsl.encoders.base import EncoderSpec
from gzsl.encoders.extractor import Extractor
from gzsl.encoders.quantization import Int8Linear, draw_calibration_image, quantize_encoder
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.errors import GzslError
from gzsl.runtime.device import Runtime, fork_seeded_rng
from gzsl.runtime.operators import supports_int8

pytestmark = pytest.mark.skipif(not supports_int8(), reason="needs an x86 CPU with AVX2")
FP32_RUNTIME = Runtime(torch.device("cpu"), torch.float32, 2)


@pytest.fixture
def wide_encoder():
    with fork_seeded_rng(0):
        network = timm.create_model("vit_small_patch16_224", depth=2, img_size=32, num_classes=0)
    spec = EncoderSpec("wide", 32, [0.5] * 3, [0.5] * 3, "bicubic", options={})
    return TimmEncoder(network, spec)


def count_quantized_layers(encoder):
    return sum(isinstance(module, Int8Linear) for module in encoder.modules())


def choose_runtime(precision):
    overrides = {"runtime.precision": precision, "runtime.device": "cpu"}
    return Runtime.from_settings(load_params(changes=overrides).runtime)


@torch.no_grad()
@given(st.integers(0, 99), st.floats(1e-4, 1e4), st.floats(0, 8), st.floats(1, 1e4), st.booleans())
def test_layer_is_close_for_any_scale_shift_and_outlier(seed, scale, shift, outlier, bias):
    with fork_seeded_rng(seed):
        layer = torch.nn.Linear(384, 48, bias)
        inputs = torch.randn(2, 5, 384)
    inputs = (inputs + torch.tensor([shift, -shift])[:, None, None]) * scale
    inputs[0, 0] = 0
    inputs[..., 7] *= outlier
    actual = Int8Linear(layer, inputs.abs().amax((0, 1)), 10)(inputs)
    inlier_rms = inputs.index_fill(2, torch.tensor(7), 0).square().mean(2, keepdim=True).sqrt()
    tolerance = 0.05 * inlier_rms + 1e-5 * (1 + inputs.abs().amax())
    assert ((actual - layer(inputs)).abs() <= tolerance).all()


@torch.no_grad()
@pytest.mark.parametrize("row_count", [1, 3, 600])
def test_maximum_quantized_values_do_not_overflow(row_count):
    patterns = torch.tensor(
        [[1, 1, 1, 1], [-1, -1, -1, -1], [0, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 1]]
    )
    inputs = torch.ones(row_count, 384)
    layer = torch.nn.Linear(384, 5)
    layer.weight.copy_(patterns.repeat(1, 96))
    actual = Int8Linear(layer, inputs[0], row_count)(inputs)
    torch.testing.assert_close(actual, layer(inputs), rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_features_are_close_and_independent_of_other_images(wide_encoder, dtype):
    images = list(np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8))
    extractor = Extractor(
        [wide_encoder], replace(FP32_RUNTIME, dtype=dtype, int8=True), full_batches=True
    )
    assert count_quantized_layers(extractor.encoders[0]) == 8
    assert count_quantized_layers(wide_encoder) == 0
    actual = extractor(images)
    expected = Extractor([wide_encoder], FP32_RUNTIME)(images)
    assert cosine_similarity(torch.tensor(actual), torch.tensor(expected)).min() > 0.999
    np.testing.assert_array_equal(extractor([np.zeros_like(images[0]), images[4]])[1], actual[4])


def test_inaccurate_quantization_is_reverted(wide_encoder, monkeypatch):
    monkeypatch.setattr(quantization, "_MAX_WEIGHT_PAIR_SUM", 0.6)
    encoder = wide_encoder.copy_for_inference()
    image = draw_calibration_image(32)
    expected = encoder(image)
    assert not quantize_encoder(encoder, 5)
    assert torch.equal(encoder(image), expected)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_narrow_and_convolutional_networks_are_not_quantized(name, tmp_path):
    assert not quantize_encoder(create_random_backbone(name, tmp_path).copy_for_inference(), 5)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_auto_selects_int8_only_without_bf16(has_bf16, monkeypatch):
    monkeypatch.setattr("gzsl.runtime.device._has_bf16", lambda _: has_bf16)
    actual = [choose_runtime(precision).int8 for precision in ("auto", "int8", "bf16", "fp32")]
    assert actual == [not has_bf16, True, False, False]


def test_int8_is_rejected_on_unsupported_hardware(monkeypatch):
    monkeypatch.setattr("gzsl.runtime.device.supports_int8", lambda: False)
    assert not choose_runtime("auto").int8
    with pytest.raises(GzslError, match="int8 needs an x86 CPU"):
        choose_runtime("int8")

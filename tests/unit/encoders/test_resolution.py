"""Selection of the backbone's low and high resolutions."""

import numpy as np
import pytest
import timm
from support import create_random_backbone

from gzsl.encoders.base import EncoderSpec
from gzsl.encoders.resolution import choose_high_resolution, choose_low_resolution
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.errors import GzslError


@pytest.mark.parametrize(
    ("image_side", "expected_high", "expected_low"), [(96, 96, 64), (3000, 224, 112), (20, 96, 64)]
)
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_automatic_sizes_match_the_images(name, image_side, expected_high, expected_low, tmp_path):
    backbone = create_random_backbone(name, tmp_path)
    high_size = choose_high_resolution(backbone, None, np.array([image_side]))
    assert high_size == expected_high
    assert choose_low_resolution(backbone.with_size(high_size), None) == expected_low


def test_size_must_be_a_multiple_of_the_patch_size(weights):
    with pytest.raises(GzslError, match=r"train_lowres.size is 60.*use 48 or 64"):
        choose_low_resolution(TimmEncoder.from_pretrained("test_vit", weights), 60)


def test_fixed_size_network_keeps_its_size():
    network = timm.create_model("mixer_s32_224", num_classes=0)
    spec = EncoderSpec("mixer", 224, [0] * 3, [1] * 3, "bicubic", options={}, pooling="head")
    backbone = TimmEncoder(network, spec)
    assert choose_high_resolution(backbone, None, np.array([96])) == 224
    assert choose_low_resolution(backbone, None) == 224
    with pytest.raises(GzslError, match=r"set train_lowres\.size to auto"):
        choose_low_resolution(backbone, 128)

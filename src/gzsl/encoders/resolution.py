"""Selection of the backbone's low and high input resolutions."""

import math
from pathlib import Path

import numpy as np

from gzsl.datasets.schema import TEST, Images
from gzsl.encoders.base import DEFAULT_PATCH_SIZE
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.errors import GzslError

MAX_AUTO_SIZE = 224
_MIN_HIGH_PATCHES_PER_SIDE = 6
_MIN_LOW_PATCHES_PER_SIDE = 4


def load_backbone(name: str, weights: Path | None, size: int | None, images: Images) -> TimmEncoder:
    """Return `TimmEncoder.from_pretrained(name, weights)` at the high resolution.

    If `size` is None, the resolution is chosen from `images`, excluding the test split.
    """
    backbone = TimmEncoder.from_pretrained(name, weights)
    shorter_sides = images.side[images.split != TEST]
    return backbone.with_size(choose_high_resolution(backbone, size, shorter_sides))


def choose_high_resolution(
    backbone: TimmEncoder, requested_size: int | None, shorter_sides: np.ndarray
) -> int:
    """Return `requested_size`, or else the median of `shorter_sides` rounded to whole patches.

    The automatic size is at least 6 patches and at most `MAX_AUTO_SIZE` pixels. Raise `GzslError`
    if `backbone` does not accept the size.
    """
    patch_size = backbone.patch_size or DEFAULT_PATCH_SIZE
    median_side = float(np.median(shorter_sides))
    patches_per_side = max(round(median_side / patch_size), _MIN_HIGH_PATCHES_PER_SIDE)
    auto_size = min(patches_per_side, MAX_AUTO_SIZE // patch_size) * patch_size
    return _resolve_size(backbone, "finetune_highres", requested_size, auto_size)


def choose_low_resolution(backbone: TimmEncoder, requested_size: int | None) -> int:
    """Return `requested_size`, or else half the patches per side of `backbone`, at least 4.

    `backbone` is at the high resolution. Raise `GzslError` if `requested_size` exceeds that, or if
    `backbone` does not accept it.
    """
    patch_size = backbone.patch_size or DEFAULT_PATCH_SIZE
    high_size = backbone.spec.size
    if requested_size and requested_size > high_size:
        raise GzslError(
            f"train_lowres.size is {requested_size}, above the high resolution of {high_size}: "
            "lower it, or raise finetune_highres.size"
        )
    patches_per_side = max(_MIN_LOW_PATCHES_PER_SIDE, math.ceil(high_size / patch_size / 2))
    auto_size = min(high_size, patches_per_side * patch_size)
    return _resolve_size(backbone, "train_lowres", requested_size, auto_size)


def _resolve_size(
    backbone: TimmEncoder, section: str, requested_size: int | None, auto_size: int
) -> int:
    """Return `requested_size`, or else `auto_size`, or the current size of a fixed-size network."""
    patch_size = backbone.patch_size
    current_size = backbone.spec.size
    if requested_size and patch_size and requested_size % patch_size:
        lower_size = max(requested_size // patch_size, 1) * patch_size
        raise GzslError(
            f"{section}.size is {requested_size}, which is not a multiple of the backbone's patch "
            f"size of {patch_size} pixels: use {lower_size} or {lower_size + patch_size}"
        )
    candidate_sizes = [requested_size] if requested_size else [auto_size, current_size]
    for size in candidate_sizes:
        if backbone.accepts_size(size):
            return size
    remedy = f"set {section}.size to auto" if requested_size else "choose another backbone.name"
    raise GzslError(
        f"{backbone.spec.name} does not accept square RGB images of "
        f"{requested_size or current_size} pixels: {remedy}"
    )

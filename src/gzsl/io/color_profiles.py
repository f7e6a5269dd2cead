"""Conversion of an image from its embedded color profile to sRGB."""

import io
import struct
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_COLOR_SPACE_FIELD = slice(16, 20)  # of an ICC header
_MAX_CACHED_PROFILES = 16
_SRGB_TOLERANCE = 1  # 8-bit levels by which variants of the sRGB profile differ
# ITU-T H.273 codes of an nclx box. Colorants are the XYZ of red, green and blue, adapted to D50.
_NCLX_COLORANTS = {
    9: ((0.67348, 0.27904, -0.00193), (0.16567, 0.67534, 0.02998), (0.12505, 0.04561, 0.79684)),
    12: ((0.51512, 0.24119, -0.00105), (0.29198, 0.69224, 0.04188), (0.15710, 0.06657, 0.78407)),
}
_NCLX_SDR_TRANSFERS = (1, 2, 6, 13, 14, 15)


def get_profile(info: Mapping[Any, Any]) -> bytes | None:
    """Return the ICC profile in an image's `info`, or the equivalent of HEIC's nclx box."""
    if isinstance(profile := info.get("icc_profile"), bytes) and profile:
        return profile
    nclx = info.get("nclx_profile") or {}
    is_sdr = nclx.get("transfer_characteristics") in _NCLX_SDR_TRANSFERS
    if is_sdr and nclx.get("color_primaries") in _NCLX_COLORANTS:
        return _build_nclx_profile(nclx["color_primaries"])
    return None


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return an 8-bit `image` in mode RGB, without alpha. An RGB `image` is changed in place.

    A `profile` that is damaged, or is for another color space than the pixels', is ignored.
    """
    color_space = profile[_COLOR_SPACE_FIELD] if profile else None
    is_cmyk = image.mode == "CMYK"
    if is_cmyk and color_space == b"CMYK" and (transform := _build_transform(profile, "CMYK")):
        return transform.apply(image)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    if color_space == b"RGB " and not is_cmyk and (transform := _build_transform(profile, "RGB")):
        return transform.apply_in_place(rgb)
    if color_space == b"GRAY" and (transform := _build_transform(profile, "L")):
        red, green, blue = rgb.split()
        if red == green == blue:  # also after the caller's convert("RGB"), which keeps the profile
            ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
            lookup_table = list(transform.apply(ramp).getchannel("G").tobytes())
            return rgb.point(lookup_table * 3)
    return rgb


@lru_cache(_MAX_CACHED_PROFILES)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `mode` to sRGB, or None if `profile` is damaged or is sRGB."""
    # LittleCMS's optimized gray transform is inexact in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    except OSError, ValueError, ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    colors = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    error = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(error).max() > _SRGB_TOLERANCE else None


@cache
def _build_nclx_profile(primaries: int) -> bytes:
    """Return the sRGB profile with the colorants of the H.273 code `primaries`."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _NCLX_COLORANTS[primaries], strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + len(tag))
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)

"""Conversion of float and high-bit-depth pixels, whose range is not declared, to 8 bits."""

import math

import numpy as np

_MAX_UINT16 = 65535
_MAX_OVERSHOOT = 0.3  # fraction of the white level: covers resampling filters and added noise
_OVERSHOOT_FRACTION = 0.01  # of the pixels, at each end, that do not decide the white level
_HOT_PIXEL_FRACTION = 0.001  # of the pixels, at each end, that may be clipped by a stretch
_MIN_PIXELS_TO_TRIM = 16
_MAX_HDR_LEVEL = 16  # fractional values up to this are not on a scale of 0 to 255
_MIN_SPAN = _MAX_UINT16 / 4  # a 16-bit image that spans less is stretched


def convert_to_uint8(pixels: np.ndarray, strict: bool = False) -> np.ndarray:
    """Return `pixels`, of shape `(height, width)` or `(height, width, 3 or 4)`, as `uint8`.

    The white level (1, 255 or 65535) is inferred from the bulk of the values, and overshoot and
    hot pixels are clipped. Values that fit no level are stretched from minimum to maximum, or
    raise `ValueError` if `strict`.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "b":
        return pixels.astype(np.uint8) * 255
    values = np.atleast_3d(pixels).astype(np.float32)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        if strict or not is_finite.any():
            raise ValueError("pixel values are not finite: replace them, as with numpy.nan_to_num")
        values[~is_finite] = np.where(
            values[~is_finite] > 0, values[is_finite].max(), values[is_finite].min()
        )
    color, alpha = values[..., :3], values[..., 3:]
    levels = _get_white_levels(pixels.dtype)
    black, white = _infer_range(color, levels, strict)
    color -= black
    color *= 255 / (white - black or 1)
    if alpha.size:
        alpha *= 255 / (_find_white_level(float(alpha.max()), levels) or _MAX_UINT16)
    return np.rint(values.clip(0, 255)).astype(np.uint8).reshape(pixels.shape)


def _get_white_levels(dtype: np.dtype) -> tuple[int, ...]:
    if dtype.kind == "f":
        return 1, 255, _MAX_UINT16
    return (_MAX_UINT16,) if dtype.str.endswith("u2") else (255, _MAX_UINT16)


def _find_white_level(maximum: float, levels: tuple[int, ...]) -> int | None:
    return next((level for level in levels if maximum <= level * (1 + _MAX_OVERSHOOT)), None)


def _infer_range(color: np.ndarray, levels: tuple[int, ...], strict: bool) -> tuple[float, float]:
    """Return the values of `color` `(height, width, channels)` that map to 0 and to 255."""
    if levels[0] != _MAX_UINT16 and color.min() >= 0 and color.max() <= levels[0]:
        return 0, levels[0]
    low, high = _compute_trimmed_range(color, _OVERSHOOT_FRACTION)
    white: float | None = _find_white_level(high, levels)
    if white == 255 and high <= _MAX_HDR_LEVEL and (color % 1).any():
        white = high
    if white is None or low < -max(_MAX_OVERSHOOT * high, 0.01 * min(white, 255)):
        if strict:
            raise ValueError(
                f"pixel values from {low:g} to {high:g} are negative or above {_MAX_UINT16}: pass "
                "values from 0 to 1 or from 0 to 255, without mean and std normalization"
            )
        return _compute_inlier_range(color)
    if white == _MAX_UINT16 and (color % 257).any():  # multiples of 257 are scaled 8-bit values
        low, high = _compute_inlier_range(color)
        if 0 < high - low < _MIN_SPAN:
            return low, high
    return 0, white


def _compute_trimmed_range(color: np.ndarray, fraction: float) -> tuple[float, float]:
    """Return the minimum and maximum without `fraction` of the nonzero pixels at each end.

    Zeros are not counted, so that a small object on a black background is no outlier.
    """
    minima, maxima = color.min(axis=2), color.max(axis=2)
    nonzero_count = np.count_nonzero(color.any(axis=2))
    trim_count = math.ceil(fraction * nonzero_count) if nonzero_count >= _MIN_PIXELS_TO_TRIM else 0
    low = np.partition(minima, trim_count, axis=None)[trim_count]
    high = np.partition(maxima, -1 - trim_count, axis=None)[-1 - trim_count]
    return float(low), float(high)


def _compute_inlier_range(color: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of the values within one span of the trimmed range."""
    low, high = _compute_trimmed_range(color, _HOT_PIXEL_FRACTION)
    span = high - low
    inliers = color[(color >= low - span) & (color <= high + span)] if span > 0 else color
    return float(inliers.min()), float(inliers.max())

"""Decoding of image files and arrays to 8-bit sRGB."""

import io
import os
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from gzsl.errors import GzslError
from gzsl.io.bit_depth import convert_to_uint8
from gzsl.io.color_profiles import convert_to_srgb, get_profile
from gzsl.io.image_repair import PNG_SIGNATURE, open_png_without_metadata, restore_jpeg_end_marker
from gzsl.io.limits import MAX_PIXELS

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray  # bytes: a file's content
# Image formats, camera raw among them, for which Pillow has no decoder.
UNSUPPORTED_SUFFIXES = frozenset(
    ".jxl .jxr .wdp .hdp .bpg .flif .exr .hdr .dcm .svg .xcf .3fr .arw .cr2 .cr3 .crw .dng .erf "  # noqa: SIM905
    ".iiq .mrw .nef .nrw .orf .pef .raf .raw .rw2 .rwl .sr2 .srf .srw .x3f".split()
)
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    "2": Image.Transpose.FLIP_LEFT_RIGHT,
    "3": Image.Transpose.ROTATE_180,
    "4": Image.Transpose.FLIP_TOP_BOTTOM,
    "5": Image.Transpose.TRANSPOSE,
    "6": Image.Transpose.ROTATE_270,
    "7": Image.Transpose.TRANSVERSE,
    "8": Image.Transpose.ROTATE_90,
}


class UnreadableImage(GzslError):
    """A file or array that cannot be decoded as an image."""


def is_one_image(array: np.ndarray) -> bool:
    """Return whether `array` is a single image, as opposed to a batch.

    A 3-D array is one image if its last axis has length 1, 3 or 4 or its first has length 3, and
    otherwise a batch of grayscale images. Raise `GzslError` for the ambiguous `(4, height, width)`.
    """
    if array.ndim != 3 or array.shape[2] in (1, 3, 4):
        return array.ndim <= 3
    if len(array) == 4:
        raise GzslError(
            f"an array of shape {array.shape} may be one RGBA image or four grey ones: pass "
            "[array] for one image, or list(array) for four"
        )
    return len(array) == 3


def open_rgb(source: ImageLike, min_side: int | None = None) -> Image.Image:
    """Return an upright 8-bit sRGB image. Raise `UnreadableImage` if decoding fails.

    With `min_side`, a file may be decoded at reduced size, with each side at least that long.
    """
    return decode_image(source, min_side)[0]


def decode_image(source: ImageLike, min_side: int | None) -> tuple[Image.Image, int]:
    """Return the result of `open_rgb`, and the length of the shorter side at full size."""
    try:
        if isinstance(source, np.ndarray):
            source = _convert_array_to_image(source)
        if isinstance(source, Image.Image):
            return _convert_to_rgb(_load_pixels(source)), min(source.size)
        with open_file(source if isinstance(source, bytes) else Path(source)) as image:
            shorter_side = min(image.size)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"size {image.width} x {image.height} exceeds the limit of {MAX_PIXELS:,} "
                    "pixels: downscale the image"
                )
            return _convert_to_rgb(_load_pixels(image, min_side)), shorter_side
    except Exception as error:  # Pillow's decoders raise errors of many types on damaged files
        name = source if isinstance(source, str | os.PathLike) else "image in memory"
        cause = str(error)
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "not an image"
            if (suffix := Path(name).suffix.lower()) in UNSUPPORTED_SUFFIXES:
                cause = f"the format {suffix} is not supported: convert the file to PNG or JPEG"
        raise UnreadableImage(f"{name}: {cause}") from error


def open_file(file: Path | bytes) -> Image.Image:
    """Open a path or a file's content lazily, like `Image.open`, with support for HEIF.

    Files that exceed Pillow's pixel or metadata limits are opened too, without changing those
    limits: they are global, and belong to the calling program.
    """
    source = file if isinstance(file, Path) else io.BytesIO(file)
    try:
        return Image.open(source)
    except Image.DecompressionBombError:
        if not isinstance(file, Path):
            raise
        image_factory: Any = Image.OPEN[Image.registered_extensions()[file.suffix.lower()]][0]
        image: Image.Image = image_factory(file)
        return image
    except Image.UnidentifiedImageError, ValueError:
        with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as stream:
            if stream.read(len(PNG_SIGNATURE)) == PNG_SIGNATURE:
                return open_png_without_metadata(PNG_SIGNATURE + stream.read())
        _register_heif_opener()
        return Image.open(source)


@cache
def _register_heif_opener() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _load_pixels(image: Image.Image, min_side: int | None = None) -> Image.Image:
    """Return `image` or a corrected copy, loaded. `min_side` is as for `open_rgb`."""
    is_deep_color = "RGB;16" in str(getattr(image, "tile", ""))  # Pillow reads the high byte
    draft_size = (min_side, min_side) if min_side else None
    reduction = image.draft(None, draft_size) if draft_size else None
    try:
        image.load()
    except OSError:
        if not isinstance(image, JpegImageFile) or image.fp is None:
            raise
        image.fp.seek(0)
        image = Image.open(io.BytesIO(restore_jpeg_end_marker(image.fp.read())))
        image.draft(None, draft_size)
        image.load()
    if reduction and (box := reduction[1]) != (0, 0, *image.size):
        # The reduced size was rounded up, which would shift the image by a fraction of a pixel.
        image = image.resize(image.size, Image.Resampling.LANCZOS, box)
    if is_deep_color:
        pixels = convert_to_uint8(np.asarray(image).astype(np.uint16) * 256 + 128)
        image = image.copy()
        image.frombytes(pixels.tobytes())
    return image


def _convert_array_to_image(array: np.ndarray) -> Image.Image:
    """Return an 8-bit image from a 2-D, channels-last or channels-first `array`."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and len(array) in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"shape {array.shape} is not (height, width), with 1, 3 or 4 channels")
    if array.size == 0:
        raise ValueError(f"shape {array.shape} has no pixels")
    return Image.fromarray(convert_to_uint8(array, strict=True))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an upright sRGB copy of a loaded `image`, composited on white."""
    # Not ImageOps.exif_transpose, which rewrites the other tags and fails if one has a wrong type.
    transposition = None
    with suppress(SyntaxError, ValueError, struct.error):  # the pixels are intact
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        transposition = _TRANSPOSE_BY_EXIF_ORIENTATION.get(str(orientation))
    profile = get_profile(image.info)
    image = image.copy() if transposition is None else image.transpose(transposition)
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these at 255
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(convert_to_srgb(rgba, profile), mask=rgba)
    else:
        image = convert_to_srgb(image, profile)
    image.info = {}  # the orientation and the profile must not be applied a second time
    return image

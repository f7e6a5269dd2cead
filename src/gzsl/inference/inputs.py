"""Conversion of the image types that the Python interface accepts."""

from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from torch import Tensor

from gzsl.io.images import ImageLike, is_one_image

Source = ImageLike | IO[bytes] | Tensor
Sources = Source | Iterable[Source]


def convert_to_images(sources: Sources) -> list[ImageLike]:
    """Return one image or an iterable of images as a list of the types that encoders accept."""
    converted = _convert_source(sources)
    if isinstance(converted, np.ndarray) and converted.dtype.kind not in "OU":
        is_single_image = is_one_image(converted)
    else:
        is_single_image = isinstance(converted, str | bytes) or not isinstance(converted, Iterable)
    if is_single_image:
        return [converted]
    return [_convert_source(source) for source in converted]


def _convert_source(source: Any) -> Any:
    """Convert a tensor to an array, and a buffer or file to bytes. Return other values as is."""
    if isinstance(source, Tensor):
        return (source.float() if source.is_floating_point() else source).numpy(force=True)
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "read"):  # read once here, since it is decoded for each encoder's input size
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)  # as in Pillow: a buffer that was just written is positioned at its end
        return source.read()
    return source

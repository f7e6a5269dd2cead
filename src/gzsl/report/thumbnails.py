"""Image thumbnails as data URLs."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

from PIL import ImageOps

from gzsl.io.images import open_rgb
from gzsl.runtime.threads import get_thread_count, prefetch_map

_THUMBNAIL_SIZE = 80  # in pixels
_JPEG_QUALITY = 70


def build_thumbnails(root: str | None, paths: Iterable[str]) -> dict[str, str]:
    """Return a JPEG data URL for each of `paths`, which are relative to `root`.

    `root` is None for precomputed features, which have no thumbnails.
    """
    if root is None:
        return {}
    distinct = list(dict.fromkeys(paths))
    files = (Path(root, path) for path in distinct)
    urls = prefetch_map(_encode_thumbnail, files, get_thread_count())
    return dict(zip(distinct, urls, strict=True))


def _encode_thumbnail(path: Path) -> str:
    image = ImageOps.fit(open_rgb(path, _THUMBNAIL_SIZE), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, optimize=True, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

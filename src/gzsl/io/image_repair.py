"""Recovery of JPEG and PNG files that Pillow rejects although their pixel data is intact."""

import io
import re
import zlib
from contextlib import suppress

from PIL import Image

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")
_MAX_PROFILE_BYTES = 2**25
_JPEG_END_MARKER = b"\xff\xd9"
# Arbitrary entropy-coded data around each of the eight restart markers. One filler alone may
# happen to decode as the zeros that the decoder substitutes for missing data.
_JPEG_FILLERS = [
    b"".join(bytes([byte] * 16 + [0xFF, 0xD0 + index % 8]) for index in range(9))
    for byte in (0x5B, 0xA6, 0xED)
]
_JPEG_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
_JPEG_BLOCK_SIZE = 64


def open_png_without_metadata(content: bytes) -> Image.Image:
    """Open a PNG whose compressed metadata is damaged, or exceeds Pillow's limit of 1 MiB.

    A color profile of up to 32 MiB is kept in `info`.
    """
    chunks = [PNG_SIGNATURE]
    profile = None
    start = len(PNG_SIGNATURE)
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])  # length, type, data, CRC
        chunk_type = content[start + 4 : start + 8]
        if chunk_type not in _PNG_COMPRESSED_METADATA:
            chunks.append(content[start:end])
        elif chunk_type == b"iCCP":
            compressed = content[start + 8 : end - 4].partition(b"\0")[2][1:]
            with suppress(zlib.error):
                profile = zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
        start = end
    image = Image.open(io.BytesIO(b"".join(chunks)), formats=["PNG"])
    image.info["icc_profile"] = profile
    return image


def restore_jpeg_end_marker(content: bytes) -> bytes:
    """Return `content` with an end marker. Raise `ValueError` if pixel data is missing too.

    The decoder substitutes missing data without an error. The data is complete if the pixels do not
    depend on what follows it.
    """
    content = content.removesuffix(b"\xff")
    restored = content + _JPEG_END_MARKER
    padded = (Image.open(io.BytesIO(content + data + _JPEG_END_MARKER)) for data in _JPEG_FILLERS)
    with suppress(OSError), Image.open(io.BytesIO(restored)) as image:
        has_all_scans = not image.info.get("progressive") or _has_all_scans(content, image)
        pixels = image.tobytes()
        if has_all_scans and all(other.tobytes() == pixels for other in padded):
            return restored
    raise ValueError("the JPEG data is truncated or damaged: copy or download the file again")


def _has_all_scans(content: bytes, image: Image.Image) -> bool:
    """Return whether a progressive JPEG has the last bit of each coefficient of each channel."""
    coefficients: set[tuple[int, int]] = set()
    for header in _JPEG_SCAN_HEADER.finditer(content, max(0, content.rfind(b"\xff\xc2\x00"))):
        end = header.end() + 2 * ord(header[1])
        first, last, approximation = content[end : end + 3].ljust(3, b"\xff")
        if approximation & 0x0F == 0:
            for channel in content[header.end() : end : 2]:
                coefficients.update((channel, index) for index in range(first, last + 1))
    return len(coefficients) == _JPEG_BLOCK_SIZE * len(image.getbands())

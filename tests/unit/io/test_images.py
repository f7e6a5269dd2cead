"""Decoding of pixel formats, EXIF orientation, array layouts and size limits."""

import io
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from support import run

from gzsl.errors import GzslError
from gzsl.io import images as images_module
from gzsl.io.images import UnreadableImage, is_one_image, open_rgb


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.new("L", (4, 4), 100), "png", (100, 100, 100)),
        (Image.new("1", (4, 4), 1), "bmp", (255, 255, 255)),
        (Image.new("RGB", (4, 4), "red").convert("P"), "gif", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "jpg", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "png", (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "tiff", (51, 51, 51)),
    ],
)
def test_pixel_formats(tmp_path, image, suffix, expected):
    image.save(path := tmp_path / f"a.{suffix}")
    assert open_rgb(path, 4).getpixel((0, 0)) == pytest.approx(expected, abs=2)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert open_rgb(tmp_path / "a.jpg", 40).size == (20, 40)
    Image.new("RGB", (41, 21)).save(tmp_path / "odd.jpg", exif=exif)
    assert open_rgb(tmp_path / "odd.jpg", 10).size == (11, 21)


def test_image_above_the_pixel_limit_is_rejected(shapes, monkeypatch):
    monkeypatch.setattr(images_module, "MAX_PIXELS", 1000)
    with pytest.raises(UnreadableImage, match="limit of 1,000 pixels"):
        open_rgb(shapes / "images/=1+1/0.png", 4)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0, 819, 4095], "u2", [0, 51, 255]),
        ([400, 440, 600], "u2", [0, 51, 255]),
        ([0, 10 * 257, 20 * 257], "u2", [0, 10, 20]),
        ([5000, 13107, 60000], "u2", [19, 51, 233]),
        ([-1000, -600, 1000], "i4", [0, 51, 255]),
        ([np.nan, -2.5, 9.0], "f4", [0, 0, 255]),
    ],
)
def test_high_bit_depth_is_scaled_to_8_bits(tmp_path, values, dtype, expected):
    Image.fromarray(np.array([values], dtype)).save(tmp_path / "a.tiff")
    assert np.asarray(open_rgb(tmp_path / "a.tiff", 1))[0, :, 0].tolist() == expected


def test_large_color_profile(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", icc_profile=bytes(3 * 2**20))
    assert open_rgb(tmp_path / "a.png", 4).getpixel((0, 0)) == (255, 0, 0)


def test_exif_tag_with_wrong_type_does_not_prevent_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Software] = "72"
    buffer = io.BytesIO()
    Image.new("RGB", (40, 20)).save(buffer, "jpeg", exif=exif)
    software_tag = b"\x01\x31\x00\x02"
    resolution_tag = b"\x01\x1a\x00\x02"
    assert software_tag in buffer.getvalue()
    (tmp_path / "a.jpg").write_bytes(buffer.getvalue().replace(software_tag, resolution_tag))
    assert open_rgb(tmp_path / "a.jpg", 40).size == (20, 40)


def test_heic(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), "red")).save(tmp_path / "a.HEIC")
    image = open_rgb(tmp_path / "a.HEIC", 32)
    assert (image.size, image.getpixel((5, 5))) == ((64, 32), pytest.approx((255, 0, 0), abs=4))


def test_channels_first():
    pixels = np.random.default_rng(0).integers(256, size=(8, 6, 3), dtype=np.uint8)
    assert is_one_image(channels_first := pixels.transpose(2, 0, 1))
    assert np.array_equal(open_rgb(channels_first, 1), pixels)
    assert not is_one_image(np.zeros((5, 8, 6)))
    with pytest.raises(GzslError, match="one RGBA image or four grey"):
        is_one_image(np.zeros((4, 8, 6)))


def test_pillow_pixel_limit_is_neither_changed_nor_enforced(shapes):
    script = """from PIL import Image
Image.MAX_IMAGE_PIXELS = 100
from gzsl.io.images import open_rgb
print(open_rgb("images/=1+1/0.png", 4).size, Image.MAX_IMAGE_PIXELS)"""
    assert run(shapes, sys.executable, "-c", script) == "(32, 32) 100\n"


def test_damaged_exif(tmp_path):
    Image.new("RGB", (4, 2), "red").save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert open_rgb(tmp_path / "a.png", 4).size == (4, 2)

"""Pixel values after decoding: float ranges, color profiles and repaired files."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.inference.inputs import convert_to_images
from gzsl.io import color_profiles
from gzsl.io.images import UnreadableImage, open_rgb

# Linear RGB to XYZ, adapted to D50.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])
ADOBE = np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]])
D50 = (0.9642, 1, 0.8249)
COLOR = (200, 110, 70)


def generate_noise(shape=(24, 32, 3)):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def encode_image(image, file_format, **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def decode_pixels(source):
    return np.asarray(open_rgb(convert_to_images(source)[0]), int)


def pack_fixed_point(values):
    return b"".join(struct.pack(">i", round(value * 2**16)) for value in values)


def build_profile(color_space, tags, connection_space=b"XYZ "):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + pack_fixed_point(D50)}
    table, data, start = b"", b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    fields = start + len(data), 0x02400000, b"mntr", color_space, connection_space, b"acsp"
    header = struct.pack(">I4xI4s4s4s12x4s28x", *fields) + pack_fixed_point(D50)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def build_curve(gamma):
    return struct.pack(">4s4xIH", b"curv", 1, round(gamma * 256))


def build_rgb_profile(matrix, padding=0):
    tags = {b"priv": bytes(8 + padding)}
    for channel, column in zip((b"r", b"g", b"b"), matrix.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + pack_fixed_point(column)
        tags[channel + b"TRC"] = build_curve(2.2)
    return build_profile(b"RGB ", tags)


def encode_srgb(linear):
    return 255 * (1.055 * np.asarray(linear) ** (1 / 2.4) - 0.055)


def compute_srgb_color(matrix):
    return encode_srgb(np.linalg.solve(SRGB, matrix @ (np.array(COLOR) / 255) ** 2.2))


@given(
    st.sampled_from([1, 255]),
    st.one_of(st.sampled_from([1.001, 255.4 / 255, -0.001]), st.floats(-1e6, 1e6)),
    st.sampled_from(["array", "tensor", "tiff"]),
    st.sampled_from([1, 4]),
)
def test_one_outlier_changes_no_other_pixel(white, outlier, container, brightness_divisor):
    expected = generate_noise((8, 8)) // brightness_divisor
    values = (expected * (white / 255)).astype(np.float32)
    values[0, 0] = outlier * white
    source = {
        "array": np.dstack([values] * 3),
        "tensor": torch.tensor(values)[None],
        "tiff": encode_image(Image.fromarray(values), "tiff"),
    }[container]
    np.testing.assert_array_equal(decode_pixels(source)[..., 0].flat[1:], expected.flat[1:])


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_resampling_overshoot_is_clipped(white):
    edges = (generate_noise((8, 8)) > 127).repeat(4, 0).repeat(4, 1).astype(np.float32)
    values = np.asarray(Image.fromarray(edges).resize((77, 77), Image.Resampling.LANCZOS))
    assert values.min() < -0.1 and values.max() > 1.1
    np.testing.assert_allclose(
        decode_pixels(values * white)[..., 0], 255 * values.clip(0, 1), atol=0.51
    )


def test_small_object_on_black_is_not_an_outlier():
    values = np.zeros((100, 100), np.float32)
    values[:5, :5] = generate_noise((5, 5))
    np.testing.assert_array_equal(decode_pixels(values)[..., 0], values)


def test_hdr_floats_are_scaled_without_their_alpha():
    values = np.dstack([generate_noise() / 100, np.ones((24, 32))])
    np.testing.assert_allclose(decode_pixels(values), generate_noise(), atol=2)


def test_hot_pixel_does_not_darken_a_12_bit_image():
    values = generate_noise((32, 32)).astype(np.uint16) * 16
    expected = decode_pixels(values)
    values[0, 0] = 65535
    np.testing.assert_array_equal(decode_pixels(values)[1:], expected[1:])


def test_normalized_array_is_rejected():
    with pytest.raises(UnreadableImage, match="without mean and std normalization"):
        open_rgb(generate_noise() / 127.5 - 1)


@pytest.mark.parametrize("matrix", [P3, ADOBE])
@pytest.mark.parametrize("file_format", ["png", "jpeg", "tiff", "webp", "avif", "heif"])
def test_rgb_profile_is_applied_once(matrix, file_format):
    pillow_heif.register_heif_opener()
    image = Image.new("RGB", (16, 16), COLOR)
    options = {} if file_format == "tiff" else {"quality": 100}
    content = encode_image(image, file_format, icc_profile=build_rgb_profile(matrix), **options)
    opened = Image.open(io.BytesIO(content))
    for source in (content, opened, opened, open_rgb(content)):
        assert decode_pixels(source)[8, 8] == pytest.approx(compute_srgb_color(matrix), abs=3)


def test_heic_nclx_primaries_are_applied():
    pillow_heif.register_heif_opener()
    nclx = {"color_primaries": 12, "transfer_characteristics": 13, "save_nclx_profile": True}
    content = encode_image(Image.new("RGB", (16, 16), COLOR), "heif", quality=100, **nclx)
    linear = ((np.array(COLOR) / 255 + 0.055) / 1.055) ** 2.4
    expected = encode_srgb(np.linalg.solve(SRGB, P3 @ linear))
    assert decode_pixels(content)[8, 8] == pytest.approx(expected, abs=3)


def test_profile_with_alpha_palette_or_megabytes_of_tags():
    expected = compute_srgb_color(P3)
    opaque = Image.new("RGB", (4, 4), COLOR)
    for image, padding, color in (
        (Image.new("RGBA", (4, 4), (*COLOR, 51)), 0, 0.2 * expected + 0.8 * 255),
        (opaque.quantize(), 0, expected),
        (opaque, 3 * 2**20, expected),
    ):
        content = encode_image(image, "png", icc_profile=build_rgb_profile(P3, padding))
        assert decode_pixels(content)[0, 0] == pytest.approx(color, abs=1.5)


@pytest.mark.parametrize(("mode", "value"), [("L", 64), ("LA", (64, 255)), ("I;16", 64 * 257)])
def test_gray_profile(mode, value):
    profile = build_profile(b"GRAY", {b"kTRC": build_curve(1)})
    content = encode_image(Image.new(mode, (4, 4), value), "png", icc_profile=profile)
    assert decode_pixels(content)[0, 0] == pytest.approx([encode_srgb(64 / 255)] * 3, abs=1)


def test_cmyk_profile():
    """In this profile cyan prints as neutral gray of lightness 50, which is 119 in sRGB."""
    ramp = bytes(range(256))
    lab_grid = bytes([255, 128, 128, 0, 128, 128] * 4 + [128, 128, 128, 0, 128, 128] * 4)
    header = b"mft1\0\0\0\0\4\3\2\0" + pack_fixed_point(np.eye(3).flat)
    profile = build_profile(b"CMYK", {b"A2B0": header + ramp * 4 + lab_grid + ramp * 3}, b"Lab ")
    content = encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "jpeg", icc_profile=profile)
    assert decode_pixels(content)[0, 0] == pytest.approx([119] * 3, abs=2)


def test_srgb_damaged_and_mismatched_profiles_leave_pixels_unchanged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    gray = build_profile(b"GRAY", {b"kTRC": build_curve(1)})
    image = Image.fromarray(generate_noise())
    profiles = srgb, gray, b"text", build_rgb_profile(P3)[:200], build_profile(b"RGB ", {})
    contents = [encode_image(image, "png", icc_profile=profile) for profile in profiles]
    contents.append(contents[0].replace(b"ICC Profile\0\0", b"ICC Profile\0\7"))
    for content in contents:
        np.testing.assert_array_equal(decode_pixels(content), generate_noise())
    assert color_profiles._build_transform(srgb, "RGB") is None


def test_transform_is_built_once(monkeypatch):
    content = encode_image(
        Image.fromarray(generate_noise()), "png", icc_profile=build_rgb_profile(P3)
    )
    expected = decode_pixels(content)
    monkeypatch.delattr(ImageCms, "buildTransform")
    np.testing.assert_array_equal(decode_pixels(content), expected)


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("missing_bytes", [1, 2])
def test_jpeg_without_end_marker_keeps_its_pixels(options, missing_bytes, tmp_path):
    content = encode_image(Image.fromarray(generate_noise()), "jpeg", **options)
    (path := tmp_path / "a.jpg").write_bytes(content[:-missing_bytes])
    with Image.open(path) as opened:
        for source in (path, path.read_bytes(), opened, opened):
            np.testing.assert_array_equal(decode_pixels(source), decode_pixels(content))
    assert open_rgb(path, 6) == open_rgb(content, 6)


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_without_some_pixel_data_is_rejected(options):
    content = encode_image(Image.fromarray(generate_noise((16, 32, 3))), "jpeg", **options)
    for length in range(content.index(b"\xff\xda") + 14, len(content) - 4):
        with pytest.raises(UnreadableImage, match="truncated"):
            open_rgb(content[:length])


@pytest.mark.parametrize("size", [(100, 70), (320, 256), (323, 257), (641, 515)])
def test_jpeg_file_and_pil_image_give_the_same_input(weights, size):
    encoder = TimmEncoder.from_pretrained("test_vit", weights).with_size(32)
    image = Image.fromarray(generate_noise((48, 48))).resize(size, Image.Resampling.BICUBIC)
    content = encode_image(image, "jpeg", quality=90)
    from_file = encoder.preprocess(content).float()
    from_image = encoder.preprocess(Image.open(io.BytesIO(content))).float()
    assert (from_file - from_image).abs().mean() < 5  # of 255, on noise

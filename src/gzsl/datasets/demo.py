"""The demo dataset: accented Latin letters, whose attributes are base letter and diacritic."""

import csv
import unicodedata
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from gzsl.datasets.schema import Classes
from gzsl.datasets.splits import sample_classes
from gzsl.io.files import atomic_directory

_LATIN_CODE_POINTS = (*range(0xC0, 0x250), *range(0x1E00, 0x1F00))
_FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
_FONT_PATTERNS = ("DejaVuSans*.ttf", "DejaVuSerif*.ttf", "STIXGeneral*.ttf")
_REFERENCE_FONT = "DejaVuSansMono.ttf"  # the DejaVu font with the fewest glyphs
_MIN_LETTERS_PER_COMPONENT = 4
_UNSEEN_FRACTION = 0.2
_MIN_RENDER_SIZE = 32  # Pillow 13 crashes on DejaVu Sans below a font size of 15 pixels


def list_letters() -> dict[str, tuple[str, str]]:
    """Return the demo's classes: lower-case letters, each mapped to its base letter and diacritic.

    Each of these components occurs in at least `_MIN_LETTERS_PER_COMPONENT` of the letters.
    """
    supported = _read_code_points(_FONT_DIRECTORY / _REFERENCE_FONT)
    letters: dict[str, tuple[str, str]] = {}
    for letter in (chr(code) for code in _LATIN_CODE_POINTS if code in supported):
        decomposed = unicodedata.normalize("NFD", letter)
        if letter.islower() and len(decomposed) == 2 and decomposed[0].isascii():
            letters[letter] = (decomposed[0], decomposed[1])
    # Dropping a letter can make its other component rare, so iterate to a fixed point.
    while True:
        counts = Counter(component for pair in letters.values() for component in pair)
        frequent_letters = {
            letter: (base, diacritic)
            for letter, (base, diacritic) in letters.items()
            if min(counts[base], counts[diacritic]) >= _MIN_LETTERS_PER_COMPONENT
        }
        if len(frequent_letters) == len(letters):
            return letters
        letters = frequent_letters


def render_demo_dataset(
    output_directory: Path, images_per_class: int, size: int, seed: int
) -> None:
    """Render the demo as an ordinary dataset directory, replacing `output_directory`.

    Images are `size` x `size` pixels. `seed` determines them and the unseen classes.
    """
    letters = list_letters()
    code_points_by_font = {
        font_file: _read_code_points(font_file)
        for pattern in _FONT_PATTERNS
        for font_file in sorted(_FONT_DIRECTORY.glob(pattern))
    }
    with atomic_directory(output_directory) as temp_directory:
        _write_class_table(temp_directory / "classes.csv", letters, seed)
        for letter in letters:
            rng = np.random.default_rng([seed, ord(letter)])
            font_files = [
                font_file
                for font_file, code_points in code_points_by_font.items()
                if ord(letter) in code_points
            ]
            class_directory = temp_directory / "images" / letter
            class_directory.mkdir(parents=True)
            for index in range(images_per_class):
                font_file = font_files[rng.integers(len(font_files))]
                image = _render_letter(letter, font_file, max(size, _MIN_RENDER_SIZE), rng)
                image = image.resize((size, size))
                image.save(class_directory / f"{index:03d}.png", compress_level=1)


def _write_class_table(path: Path, letters: dict[str, tuple[str, str]], seed: int) -> None:
    """Write one binary attribute per component, and mark a random sample of classes as unseen."""
    components = sorted({component for pair in letters.values() for component in pair})
    attributes = np.array(
        [[component in pair for component in components] for pair in letters.values()], np.float32
    )
    all_classes = np.ones(len(letters), bool)
    classes = Classes(
        name=np.array(list(letters)),
        unseen=~all_classes,
        withheld=~all_classes,
        descriptor=attributes,
        recipe={},
    )
    unseen = sample_classes(classes, all_classes, _UNSEEN_FRACTION, min_remaining=0, seed=str(seed))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["class", "unseen", *map(_get_attribute_name, components)])
        for letter, is_unseen, row in zip(letters, unseen, attributes.astype(int), strict=True):
            writer.writerow([letter, str(is_unseen).lower(), *row])


def _get_attribute_name(component: str) -> str:
    if component.isascii():
        return f"letter {component}"
    return unicodedata.name(component).removeprefix("COMBINING ").lower()


def _read_code_points(font_file: Path) -> set[int]:
    return set(FT2Font(str(font_file)).get_charmap())


def _render_letter(
    letter: str, font_file: Path, size: int, rng: np.random.Generator
) -> Image.Image:
    """Return a grayscale image of `letter` with random scale, contrast, offset, angle and blur."""
    font_size = round(size * rng.uniform(0.55, 0.75))
    font = ImageFont.truetype(font_file, font_size, layout_engine=ImageFont.Layout.BASIC)
    background = int(rng.integers(190, 256))
    foreground = int(rng.integers(0, 80))
    left, top, right, bottom = font.getbbox(letter)
    centered_origin = (size - np.array([left + right, top + bottom])) / 2
    x, y = centered_origin + rng.uniform(-0.06, 0.06, 2) * size
    image = Image.new("L", (size, size), background)
    ImageDraw.Draw(image).text((x, y), letter, fill=foreground, font=font)
    image = image.rotate(rng.uniform(-8, 8), Image.Resampling.BICUBIC, fillcolor=background)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.008) * size))

"""The default settings, with the real backbone and language model from the hub."""

import csv
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import read_metrics, run_stages

import gzsl
from gzsl.cli import main

pytestmark = pytest.mark.download
COLORS = {"red": "#d22", "green": "#2a2", "blue": "#22d", "yellow": "#ec0"}
SIDE_COUNTS = {"circle": 60, "triangle": 3}
UNSEEN_CLASSES = ("blue_triangle", "yellow_circle")


def draw_class_images(directory, color, shape, rng):
    directory.mkdir(parents=True)
    for index in range(8):
        image = Image.new("RGB", (96, 96), "white")
        bounding_circle = (*rng.uniform(40, 56, 2), rng.uniform(25, 38))
        rotation = rng.uniform(-15, 15)
        canvas = ImageDraw.Draw(image)
        canvas.regular_polygon(bounding_circle, SIDE_COUNTS[shape], rotation, COLORS[color])
        image.save(directory / f"{index}.png")


def test_class_directories_and_names_are_sufficient(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for color in COLORS:
        for shape in SIDE_COUNTS:
            name = f"{color}_{shape}"
            parent = tmp_path / ("new" if name in UNSEEN_CLASSES else "photos")
            draw_class_images(parent / name, color, shape, rng)
    (tmp_path / "photos/blue_triangle").mkdir()
    metrics = read_metrics(run_stages(tmp_path, {"data.path": "photos"}))
    assert metrics["S"] > 90
    assert metrics["zero_shot"]["S"] > 70

    model_path = str(tmp_path / "extended")
    main(["add-class", str(tmp_path / "models/gzsl"), "--name", "gelber Kreis", "-o", model_path])
    capsys.readouterr()
    main(["predict", model_path, str(tmp_path / "new")])
    predicted = [row["predicted"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert predicted[:8].count("blue_triangle") >= 6
    assert predicted[8:].count("gelber Kreis") >= 6

    noise_images = [rng.integers(0, 256, (96, 96, 3), np.uint8) for _ in range(4)]
    is_familiar = gzsl.load(model_path).familiar([*sorted(tmp_path.glob("new/*/*")), *noise_images])
    assert is_familiar[:8].all()
    assert not is_familiar[16:].any()
    # These are near the out-of-distribution threshold, so the precision moves some across it.
    assert is_familiar[8:16].sum() >= 3

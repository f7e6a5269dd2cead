"""The whole pipeline on datasets with few classes or few labels."""

import json
import shutil

import pytest
from support import draw_photos, get_tiny_overrides, read_metrics, run_stages

import gzsl


def run_pipeline(directory, settings, image_counts):
    """Run every stage on the classes of `image_counts`. Return 10 new images of each, by class."""
    photos = draw_photos(directory / "photos", max(image_counts.values()) + 10)
    new_images = {}
    for name, count in image_counts.items():
        paths = sorted((photos / name).iterdir())
        (directory / "dataset" / name).mkdir(parents=True)
        for path in paths[:count]:
            shutil.copy(path, directory / "dataset" / name)
        new_images[name] = paths[-10:]
    run_stages(directory, settings | {"data.path": "dataset"})
    return new_images


@pytest.fixture
def settings(weights, language_model):
    return get_tiny_overrides(weights) | {"language.model": str(language_model)}


@pytest.mark.parametrize(
    "image_counts",
    [
        {"Red_On_White": 12, "Blue_On_White": 12},
        {"Red_On_White": 12, "Blue_On_White": 12, "Green_On_White": 12},
        {"Red_On_White": 12, "Blue_On_White": 12, "Green_On_White": 0},
        {"Red_On_White": 20, "Blue_On_White": 1},
        {"Red_On_White": 2, "Blue_On_White": 2},
    ],
)
def test_pipeline_classifies_new_images_of_few_classes(tmp_path, settings, image_counts):
    new_images = run_pipeline(tmp_path, settings, image_counts)
    model = gzsl.load(tmp_path / "models/gzsl")
    assert dict(zip(model.classes_, model.classes.unseen, strict=True)) == {
        name: count == 0 for name, count in image_counts.items()
    }
    for name, paths in new_images.items():
        assert (model.predict(paths) == name).mean() >= 0.9


def test_release_fits_its_own_weights(tmp_path, settings):
    run_pipeline(tmp_path, settings, {"Red_On_White": 8, "Blue_On_Sky": 8, "Green_On_White": 8})
    evaluated, released = (gzsl.load(tmp_path / "models" / name) for name in ("evaluated", "gzsl"))
    assert (evaluated.classes.unseen.sum(), released.classes.unseen.sum()) == (1, 0)
    assert released.joint != evaluated.joint


def test_report_gives_no_estimate_from_two_small_classes(tmp_path, settings):
    names = [
        f"{color}_On_{background}"
        for color in ("Red", "Green", "Blue")
        for background in ("White", "Black", "Sand", "Sky")
    ]
    run_pipeline(tmp_path, settings, dict.fromkeys(names, 0) | dict.fromkeys(names[:2], 4))
    assert set(read_metrics(tmp_path)["validation"].values()) == {None}
    details = json.loads((tmp_path / "results/details.json").read_text())
    label_count = details["estimate_requirements"]["additional_labels"]
    report = (tmp_path / "results/report.md").read_text()
    assert label_count >= 30
    assert "no estimate" in report and f"at least {label_count} more labels" in report

"""Reruns with the feature cache or a kept backbone extract fewer images, with identical results."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import read_directory_bytes, run_stages, until

from gzsl.errors import GzslError


@pytest.fixture
def project(trained, tmp_path, capsys):
    capsys.readouterr()
    return shutil.copytree(trained, tmp_path / "project")


def read_extracted_counts(capsys):
    return [int(count) for count in re.findall(r"extracted (\d+) of", capsys.readouterr().err)]


def add_images(project, image_count):
    rng = np.random.default_rng(1)
    class_directories = rng.choice(sorted(project.glob("shapes/images/*")), image_count)
    for index, directory in enumerate(class_directories):
        Image.open(directory / "0.png").rotate(3 * index + 5).save(directory / f"new {index}.png")


def test_only_new_images_are_extracted_and_the_outputs_are_identical(project, capsys):
    image_directory = project / "shapes/images"
    (image_directory / "red on sky/0.png").rename(image_directory / "blue on sky/moved.png")
    run_stages(project, {"data.seed": 1}, until("extract pretrained"))
    assert read_extracted_counts(capsys) == [0]
    add_images(project, 2)
    run_stages(project, {}, until("extract tuned"))
    outputs_with_cache = read_directory_bytes(project / "data")
    assert read_extracted_counts(capsys)[0] == 2
    run_stages(project, {"runtime.cache_gb": 0}, until("extract tuned"))
    assert read_directory_bytes(project / "data") == outputs_with_cache
    assert read_extracted_counts(capsys)[0] == 162


@pytest.mark.parametrize("damage", ["deleted", "truncated", "overwritten", "not a directory"])
def test_damaged_cache_changes_no_output(project, trained, damage, capsys):
    for pack_path in project.glob(".cache/features/*.features"):
        content = pack_path.read_bytes()
        middle = len(content) // 2
        tail = b"?" * 8 + content[middle + 8 :] if damage == "overwritten" else b""
        pack_path.write_bytes(content[:middle] + tail)
    if damage in ("deleted", "not a directory"):
        shutil.rmtree(project / ".cache")
    if damage == "not a directory":
        (project / ".cache").touch()
    run_stages(project, {}, ["extract pretrained"] * 2)
    assert read_directory_bytes(project / "data") == read_directory_bytes(trained / "data")
    if damage in ("deleted", "truncated"):
        assert read_extracted_counts(capsys) == [160, 0]


def test_image_modified_after_the_split_is_not_cached(project):
    shutil.rmtree(project / ".cache")
    shutil.copy(project / "shapes/images/=1+1/0.png", project / "shapes/images/=1+1/1.png")
    with pytest.raises(GzslError, match=r"1\.png has changed since the split"):
        run_stages(project, {}, ["extract pretrained"])
    assert not list(project.glob(".cache/**/*.features"))


@pytest.mark.parametrize("seed", [0, 1])
def test_kept_backbone_accepts_new_images_without_leakage(project, trained, seed, capsys):
    shutil.copytree(project / "models/highres", project / "kept")
    add_images(project, 40)
    run_stages(project, {"backbone.keep": "kept", "data.seed": seed})
    assert read_extracted_counts(capsys) == [40, 40]
    weights_path = "models/gzsl/backbone.safetensors"
    assert (project / weights_path).read_bytes() == (trained / weights_path).read_bytes()
    old = pd.read_parquet(trained / "data/split/images.parquet")
    new = pd.read_parquet(project / "data/split/images.parquet")
    merged = old.merge(new, on="sha256", suffixes=("_old", "_new"))
    assert set(merged.split_new[merged.split_old == "train"]) == {"train"}
    assert "test" not in set(merged.split_new[merged.split_old == "validation"])
    assert set(new.split[~new.sha256.isin(old.sha256)]) == {"train", "validation", "test"}


def test_stale_tuned_backbone_is_rejected_after_a_new_split(project):
    with pytest.raises(GzslError, match=r"would now test or validate it.*backbone\.keep"):
        run_stages(project, {"data.seed": 1}, [*until("extract pretrained"), "extract tuned"])
    with pytest.raises(GzslError, match="must be a copy of models/highres"):
        run_stages(project, {"backbone.keep": "models/gzsl"}, until("split"))

"""Training from class names, with a tiny language model in a local directory."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import loadmat
from support import (
    draw_photos,
    get_tiny_overrides,
    read_directory_bytes,
    read_metrics,
    run_stages,
    write_csv,
)
from tiny_language import CLASS_NAMES

import gzsl
from gzsl.cli import main
from gzsl.config.language import resolve_model_name
from gzsl.config.params import load_params
from gzsl.datasets.schema import Classes
from gzsl.encoders.open_clip_encoder import OpenClipEncoder
from gzsl.encoders.text.tower import TextTower
from gzsl.errors import GzslError
from gzsl.io.language_files import LanguageFiles

NO_TUNING = {"train_lowres.epochs": 0, "finetune_highres.epochs": 0}
# Two seen classes that get each other's images, so that their names alone classify them wrongly.
SWAPPED_CLASSES = ("Red_On_Sky", "Green_On_Sky")


def draw_photos_with_swapped_classes(directory):
    draw_photos(directory)
    first, second = (directory / name for name in SWAPPED_CLASSES)
    temp_path = first.rename(directory / "swap")
    second.rename(first)
    temp_path.rename(second)
    return directory


@pytest.fixture(scope="module")
def language_overrides(weights, language_model):
    return get_tiny_overrides(weights) | {
        "data.path": "photos",
        "language.model": str(language_model),
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory, language_overrides):
    """A finished run on class directories without a class table, with a tuned backbone."""
    directory = tmp_path_factory.mktemp("project")
    draw_photos_with_swapped_classes(directory / "photos")
    return run_stages(directory, language_overrides)


def test_training_images_correct_what_zero_shot_misclassifies(project):
    metrics = read_metrics(project)
    assert min(metrics["H"], metrics["baseline"]["H"]) > 90
    assert metrics["zero_shot"]["U"] > 90
    assert metrics["zero_shot"]["S"] < 90 < min(metrics["S"], metrics["baseline"]["S"])
    predictions = pd.read_parquet(project / "results/predictions.parquet")
    swapped = predictions[predictions.label.isin(SWAPPED_CLASSES)]
    assert set(swapped.label) == set(SWAPPED_CLASSES)
    assert list(swapped.predicted) == list(swapped.label)


def test_model_from_class_directories_predicts_reports_and_exports(project, tmp_path, monkeypatch):
    expected = pd.read_parquet(project / "results/predictions.parquet")
    model = gzsl.load(shutil.copytree(project / "models/evaluated", tmp_path / "moved"))
    image_paths = [project / "photos" / path for path in expected.path]
    assert list(model.predict(image_paths)) == list(expected.predicted)
    probabilities = model.predict_proba(image_paths).max(1)
    np.testing.assert_allclose(probabilities, expected.probability, atol=0.02)
    for report_name in ("report.html", "report.md"):
        report = (project / "results" / report_name).read_text("utf-8")
        assert "Plain zero-shot, test" in report
        assert "met most classes on the web" in report
    monkeypatch.chdir(project)
    main(["export", str(tmp_path / "out")])
    assert loadmat(tmp_path / "out/res101.mat")["features"].shape == (64, 160)
    assert loadmat(tmp_path / "out/att_splits.mat")["att"].shape == (32, 16)


def test_zero_shot_is_the_cosine_to_the_plain_prompt(project, language_model):
    test_rows = pd.read_parquet(project / "data/features/language").query("split == 'test'")
    classes = Classes.read(project / "data/described.parquet")
    encoder = OpenClipEncoder.from_pretrained(LanguageFiles.find(str(language_model)))
    expected_embeddings = encoder.embed_text([f"a photo of a {name}" for name in classes.name])
    np.testing.assert_allclose(classes.text["zero_shot"], expected_embeddings, atol=0.03)
    predicted = (np.stack(test_rows.features) @ classes.text["zero_shot"].T).argmax(1)
    accuracy = 100 * (classes.name[predicted] == test_rows.label).groupby(test_rows.label).mean()
    expected_unseen_accuracy = pytest.approx(accuracy[classes.unseen].mean(), abs=0.01)
    assert read_metrics(project)["zero_shot"]["U"] == expected_unseen_accuracy


def test_noise_in_test_images_changes_no_prompt_or_weight(project, tmp_path, language_overrides):
    photos = draw_photos_with_swapped_classes(tmp_path / "photos")
    rng = np.random.default_rng(0)
    test_rows = pd.read_parquet(project / "data/split/images.parquet").query("split == 'test'")
    for path in test_rows.path:
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(photos / path)
    run_stages(tmp_path, language_overrides)
    for name in ("language", "lowres", "highres", "hybrid", "evaluated"):
        assert read_directory_bytes(tmp_path / "models" / name) == read_directory_bytes(
            project / "models" / name
        )


@pytest.mark.parametrize("seen_count", [2, 12])
def test_empty_directories_are_unseen_classes_and_names_can_be_added(
    seen_count, tmp_path, language_overrides
):
    photos = draw_photos(tmp_path / "photos")
    *unseen_directories, added_directory = [
        directory
        for index, directory in enumerate(sorted(photos.iterdir()))
        if index * 5 % 16 >= seen_count
    ]
    (tmp_path / "held_out").mkdir()
    for directory in (*unseen_directories, added_directory):
        directory.rename(tmp_path / "held_out" / directory.name)
    for directory in unseen_directories:
        directory.mkdir()
    run_stages(tmp_path, language_overrides)
    added_name = added_directory.name
    original_path = tmp_path / "models/gzsl"
    extended_path = tmp_path / "extended"
    main(["add-class", str(original_path), "--name", added_name, "-o", str(extended_path)])

    original = gzsl.load(original_path)
    extended = gzsl.load(extended_path)
    image_paths = sorted([*tmp_path.glob("held_out/*/*"), *photos.glob("*/*")])
    labels = np.array([path.parent.name for path in image_paths])
    features = extended.features(image_paths)
    scores = extended.scores(features)
    is_correct = extended.classes_[scores.argmax(1)] == labels
    assert is_correct.mean() > 0.9
    assert is_correct[labels == added_name].mean() > 0.7
    original_scores = scores[:, extended.classes_ != added_name]
    torch.testing.assert_close(original_scores, original.scores(features))


def test_shuffled_names_do_not_degrade_a_class_table(tmp_path, shapes, language_overrides):
    table = pd.read_csv(shapes / "classes.csv")
    table["name"] = np.random.default_rng(0).permutation(CLASS_NAMES)
    table.to_csv(shapes / "classes.csv", index=False)
    overrides = language_overrides | NO_TUNING | {"data.path": "shapes", "hybrid.folds": 5}
    table_metrics = read_metrics(run_stages(tmp_path, overrides | {"language.model": "none"}))
    assert set(table_metrics["zero_shot"].values()) == {None}
    combined_metrics = read_metrics(run_stages(tmp_path, overrides))
    assert combined_metrics["zero_shot"]["H"] < 30
    assert combined_metrics["H"] >= table_metrics["H"] - 0.5


def test_sentences_describe_classes_with_uninformative_names(tmp_path, language_overrides):
    photos = draw_photos(tmp_path / "photos")
    descriptions = {}
    for index, directory in enumerate(sorted(photos.iterdir())):
        class_name = f"{index:03}"
        descriptions[class_name] = f"{directory.name} | a photo of a {directory.name}"
        directory.rename(photos / class_name)
    write_csv(photos / "classes.csv", [("class", "description"), *descriptions.items()])
    overrides = language_overrides | NO_TUNING | {"language.prompt": "a {} photo"}
    metrics = read_metrics(run_stages(tmp_path, overrides))
    assert metrics["zero_shot"]["H"] < 30
    assert metrics["H"] > 90

    model = gzsl.load(tmp_path / "models/gzsl")
    assert model.classes.language["prompts"] == ["a {} photo"]
    extended = model.add_classes([{"class": "copy", "description": descriptions["000"]}])
    np.testing.assert_allclose(*extended.classes.text["sentences"][[0, -1]], atol=0.02)
    sentences = {sentence.strip() for sentence in descriptions["003"].split("|")}
    assert set(model.rename_class("003", "x").explain(photos / "003/0.png")[0]) == sentences

    edited = model.describe_classes([{"class": "003", "description": "sky"}, {"class": "004"}])
    assert list(edited.sentences["003"]) == ["sky"]
    assert edited.sentences["004"].keys() == model.sentences["004"].keys()
    is_changed = (edited.head.weight - model.head.weight).abs().amax(1) > 0.1
    assert list(model.classes_[is_changed]) == ["003"]

    named = model.describe_classes([{"class": "003", "name": "red on sky"}])
    redescribed = named.describe_classes([{"class": "003"}])
    expected_embeddings = named.classes.text["name"]
    np.testing.assert_allclose(redescribed.classes.text["name"], expected_embeddings, atol=0.02)
    renamed = named.rename_class("003", "003 blue").describe_classes([{"class": "003 blue"}])
    assert renamed.classes.language["words"]["003 blue"] == "blue"


def test_added_names_are_parsed_together_with_the_existing_ones(project, capsys):
    model = gzsl.load(project / "models/gzsl").add_classes([{"class": "1_red", "name": "sky"}])
    model = model.add_classes([{"class": "5_blue"}]).describe_classes([{"class": "1_red"}])
    words = model.classes.language["words"]
    assert (words["1_red"], words["5_blue"]) == ("sky", "blue")
    model.add_classes([{"class": "blue!"}])
    assert "reads '5_blue', 'blue!' as the same tokens" in capsys.readouterr().err


def test_explanation_without_sentences_lists_the_nearest_classes(project):
    model = gzsl.load(project / "models/gzsl")
    image_path = project / "photos/Red_On_Sky/0.png"
    ranked_names = model.classes_[np.argsort(-model.predict_proba(image_path)[0])]
    assert model.explain(image_path, 2) == [[f"like {name}" for name in ranked_names[1:3]]]


def test_added_images_override_an_uninformative_name(project):
    model = gzsl.load(project / "models/evaluated")
    class_name = model.classes_[model.classes.unseen][0]
    image_paths = sorted((project / "photos" / class_name).iterdir())
    model = model.remove_classes(class_name)
    name_only = model.add_classes([{"class": "of a photo"}])
    assert "of a photo" not in set(name_only.predict(image_paths[4:]))
    with_images = model.add_images("of a photo", image_paths[:4])
    assert set(with_images.predict(image_paths[4:])) == {"of a photo"}


def test_modified_language_model_is_reported(language_model, tmp_path):
    directory = shutil.copytree(language_model, tmp_path / "copy")
    files = LanguageFiles.find(str(directory))
    config_path = directory / "open_clip_config.json"
    config = json.loads(config_path.read_text())
    config["model_cfg"]["vision_cfg"]["layers"] = 2
    config_path.write_text(json.dumps(config))
    with pytest.raises(GzslError, match="no longer holds the language model"):
        TextTower(files)
    with pytest.raises(GzslError, match=r"weights lack 'transformer\.resblocks\.1"):
        OpenClipEncoder.from_pretrained(files)


def test_prompt_without_a_placeholder_is_rejected():
    with pytest.raises(GzslError, match=r"the prompt needs \{\}"):
        load_params(changes={"language.prompt": "a photo"})


def test_default_language_model_is_pinned_and_a_failed_download_is_reported(monkeypatch):
    requested_revisions = []

    def fail_download(*args, revision):
        requested_revisions.append(revision)
        raise RuntimeError("download failed")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(GzslError, match=r"set language\.model to a folder"):
        LanguageFiles.find(resolve_model_name("auto")).get("tokenizer.json")
    assert len(requested_revisions[0]) == 40


def test_rerun_with_the_same_texts_does_not_load_the_text_tower(project, tmp_path, monkeypatch):
    rerun = shutil.copytree(project, tmp_path / "project")
    run_stages(rerun, {"runtime.cache_gb": 0}, ["describe"])
    assert read_directory_bytes(rerun / "data") == read_directory_bytes(project / "data")
    monkeypatch.setattr(TextTower, "__init__", lambda *_: pytest.fail("text tower loaded"))
    run_stages(rerun, {"runtime.cache_gb": 1}, ["describe"])
    assert read_directory_bytes(rerun / "data") == read_directory_bytes(project / "data")
    with pytest.raises(pytest.fail.Exception, match="text tower loaded"):
        run_stages(rerun, {"language.prompt": "on {}"}, ["describe"])

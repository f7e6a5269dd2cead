"""Seen classes with only a few training images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_photos, get_tiny_overrides, read_metrics, run_stages, train_toy_model

import gzsl
from gzsl.incremental.few_shot import find_few_shot_classes

CLASS_SIZES = np.where(np.arange(30) < 5, 1, 15)


@pytest.fixture(scope="module")
def toy_problem():
    return train_toy_model(sizes=CLASS_SIZES)


@pytest.mark.parametrize("method", ["contrastive", "generation", "basic", "embedding"])
def test_few_shot_classes_gain_more_accuracy_than_others_lose(method, monkeypatch):
    def compute_accuracies():
        model, features, labels, ranks = train_toy_model({"hybrid.method": method}, CLASS_SIZES)
        correct = model.predict_top_k(features, 1)[0][:, 0] == labels
        is_test = ranks >= 15
        return correct[is_test & (labels < 5)].mean(), correct[is_test & (labels >= 5)].mean()

    few_shot_accuracy, other_accuracy = compute_accuracies()
    monkeypatch.setattr("gzsl.incremental.few_shot._MAX_IMAGE_COUNT", 0)
    baseline_few_shot_accuracy, baseline_other_accuracy = compute_accuracies()
    assert few_shot_accuracy > max(baseline_few_shot_accuracy + 0.05, 0.6)
    assert other_accuracy > baseline_other_accuracy - 0.025


def test_few_shot_classes_are_seen_and_record_no_edit(toy_problem, tmp_path):
    model, features, *_ = toy_problem
    assert list(np.flatnonzero(model.classes.unseen)) == list(range(24, 30))
    assert not model.edits
    assert list(np.bincount(model.memory.labels)) == list(CLASS_SIZES[:24])
    model.save(tmp_path / "model")
    loaded = gzsl.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.scores(features), model.scores(features), atol=1e-4)
    readded = loaded.remove_classes("29").add_encoded_classes(
        model.classes.select_rows(np.array([29]))
    )
    np.testing.assert_allclose(
        readded.scores(features)[:, :29], model.scores(features)[:, :29], atol=1e-3
    )


def test_reset_pool_restores_the_scores(toy_problem):
    model, features, *_ = toy_problem
    updater, state = model.adapt_features(features).learning
    assert state.pool_known.any()
    head = updater.build_head(state.reset_pool(), model.classes)
    np.testing.assert_allclose(
        head(model.embed_features(features)), model.scores(features), atol=1e-4
    )


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([30, 30, 3, 4, 0], [2]),
        ([3, 3, 2, 3], []),
        ([3, 3, 1, 3], [2]),
        ([900, 3, 3, 3, 3, 3], []),
    ],
)
def test_few_shot_classes_are_small_in_absolute_and_relative_size(counts, expected):
    assert list(np.flatnonzero(find_few_shot_classes(np.array(counts)))) == expected


@given(st.lists(st.integers(1, 12), min_size=2, max_size=20), st.integers(0, 9))
def test_at_least_two_classes_are_not_few_shot(sizes, unseen_count):
    is_few_shot = find_few_shot_classes(np.array(sizes + [0] * unseen_count))
    assert is_few_shot.sum() <= len(sizes) - 2
    assert list(is_few_shot) == [*find_few_shot_classes(np.array(sizes)), *[False] * unseen_count]


def test_pipeline_learns_a_class_with_one_image(tmp_path, weights, language_model):
    image_directory = draw_photos(tmp_path / "photos")
    held_out = tmp_path / "held_out"
    held_out.mkdir()
    for file in sorted((image_directory / "Red_On_Sky").iterdir())[1:]:
        file.rename(held_out / file.name)
    (image_directory / "Red_On_Red").mkdir()
    overrides = {"data.path": "photos", "language.model": str(language_model)}
    run_stages(tmp_path, get_tiny_overrides(weights) | overrides)
    assert read_metrics(tmp_path)["S"] > 90
    for name in ("evaluated", "gzsl"):
        model = gzsl.load(tmp_path / "models" / name)
        assert list(model.classes_[model.classes.unseen]) == ["Red_On_Red"]
        assert list(model.classes_[model.learning.state.photo_count > 0]) == ["Red_On_Sky"]
        assert set(model.predict(sorted(held_out.iterdir()))) == {"Red_On_Sky"}

"""Edits of a trained model."""

import json
import shutil
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, cli, read_directory_bytes, train_toy_model, write_csv

import gzsl
from gzsl.errors import GzslError

TEAL_ROW = {"class": "teal", "colour": "green|blue", "ground": "sky"}


@pytest.fixture(scope="module")
def toy_problem():
    return train_toy_model()


@pytest.fixture(scope="module")
def model(trained):
    return gzsl.load(trained / "models/gzsl")


@pytest.fixture(scope="module")
def features(model, trained):
    return model.features(sorted(trained.glob("shapes/images/*/0.png")))


def compute_scores_by_class(model, features):
    return dict(zip(model.classes_, model.scores(features).T, strict=True))


def assert_same_scores(first, second, names):
    for name in names:
        torch.testing.assert_close(first[name], second[name], atol=1e-3, rtol=1e-4)


def test_added_images_improve_unseen_accuracy(toy_problem):
    model, make_toy_features, labels, ranks = toy_problem
    unseen = model.classes.unseen[labels]
    is_test = ranks >= 30

    def compute_accuracies(count):
        rows = unseen & (ranks < count)
        edited = (
            model.add_features(model.classes_[labels[rows]], make_toy_features[rows])
            if count
            else model
        )
        correct = edited.predict_top_k(make_toy_features, 1)[0][:, 0] == labels
        return correct[is_test & unseen].mean(), correct[is_test & ~unseen].mean()

    (zero_shot, seen_before), (one_shot, _), (ten_shot, seen_after) = map(
        compute_accuracies, (0, 1, 10)
    )
    assert zero_shot < one_shot < ten_shot
    assert ten_shot > 0.9
    assert seen_after > seen_before - 0.02


def test_added_images_shift_a_seen_class_in_proportion_to_their_count(toy_problem):
    model, make_toy_features, labels, _ = toy_problem
    other_features = make_toy_features[labels == 29]

    def compute_absorbed_fraction(count):
        edited = model.add_features(
            np.array(["00"] * count), np.resize(other_features, (count, make_toy_features.shape[1]))
        )
        return (edited.remove_classes("29").predict_top_k(other_features, 1)[0] == 0).mean()

    assert compute_absorbed_fraction(1) < 0.2 and compute_absorbed_fraction(60) > 0.9


@pytest.mark.parametrize(
    "overrides",
    [{"hybrid.method": method} for method in ("embedding", "generation", "basic")]
    + [{"hybrid.anchor": "none"}],
)
def test_every_method_learns_from_added_images(overrides):
    model, make_toy_features, labels, ranks = train_toy_model(overrides)
    rows = model.classes.unseen[labels] & (ranks < 10)
    edited = model.add_features(model.classes_[labels[rows]], make_toy_features[rows])
    is_test = model.classes.unseen[labels] & ~rows
    before, after = (
        (
            variant.predict_top_k(make_toy_features[is_test], 1, list(variant.classes_[24:]))[0][
                :, 0
            ]
            == labels[is_test]
        ).mean()
        for variant in (model, edited)
    )
    assert after > before


def test_a_class_is_added_from_images_alone(model, trained, features, tmp_path, capsys):
    directory = trained / "shapes/images/파랑"
    model.remove_classes("파랑").save(tmp_path / "removed")
    cli(
        capsys,
        "add-images",
        tmp_path / "removed",
        "Felix",
        *sorted(directory.iterdir())[:5],
        "-o",
        tmp_path / "added",
    )
    edited = gzsl.load(tmp_path / "added")
    assert list(edited.predict(sorted(directory.iterdir())[5:], among="seen")).count("Felix") >= 4
    other_names = set(model.classes_) - {"파랑"}
    assert_same_scores(
        compute_scores_by_class(edited, features),
        compute_scores_by_class(model, features),
        other_names,
    )


def test_edits_commute_and_are_recorded(model, trained, features, tmp_path):
    edits = [
        lambda source: source.add_images("=1+1", trained / "shapes/images/=1+1"),
        lambda source: source.remove_classes("red on sky"),
        lambda source: source.rename_class("blue on white", "zebra"),
        lambda source: source.add_classes([TEAL_ROW]),
    ]
    results = []
    for step, order in enumerate(list(permutations(edits))[::7]):
        edited = model
        for edit in order:
            edit(edited).save(tmp_path / str(step), overwrite=True)
            edited = gzsl.load(tmp_path / str(step))
        results.append(compute_scores_by_class(edited, features))
        assert list(edited.classes_) == sorted(results[0])
        assert_same_scores(results[0], results[-1], set(results[0]) - {"teal"})
        # An added class is fitted against the seen classes that remain at that time.
        torch.testing.assert_close(results[-1]["teal"], results[0]["teal"], atol=0.1, rtol=0.1)
    before = compute_scores_by_class(model, features)
    before["zebra"] = before["blue on white"]
    assert_same_scores(before, results[0], set(results[0]) - {"teal", "=1+1"})
    recorded = json.loads((tmp_path / "0/model.json").read_text("utf-8"))["edits"]
    assert [(edit["edit"], edit["classes"]) for edit in recorded] == [
        ("add-images", ["=1+1"]),
        ("remove-class", ["red on sky"]),
        ("rename-class", ["blue on white"]),
        ("add-class", ["teal"]),
    ]


@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "remove", "rename"]), st.integers(0, 99)), max_size=6
    )
)
def test_unedited_classes_keep_their_scores_and_exemplars(toy_problem, steps):
    model, make_toy_features, _, _ = toy_problem
    edited_names = set()
    edited = model
    for step, (kind, index) in enumerate(steps):
        edited_names.add(name := edited.classes_[index % len(edited.classes_)])
        if kind == "add":
            edited = edited.add_features(np.array([name]), make_toy_features[index : index + 1])
        elif kind == "remove":
            edited = edited.remove_classes(name)
        else:
            edited = edited.rename_class(name, f"{index}-{step}")
    unedited_names = set(model.classes_) - edited_names
    assert_same_scores(
        compute_scores_by_class(model, make_toy_features[::40]),
        compute_scores_by_class(edited, make_toy_features[::40]),
        unedited_names,
    )
    for name in unedited_names:
        old, new = (
            variant.memory.features[variant.classes_[variant.memory.labels] == name]
            for variant in (model, edited)
        )
        assert old.equal(new)


def test_describe_class_equals_remove_and_add(model, features, tmp_path, capsys, trained):
    table = write_csv(tmp_path / "new.csv", [list(TEAL_ROW), ["=1+1", "green|blue", "sky"]])
    cli(capsys, "describe-class", trained / "models/gzsl", table, "-o", tmp_path / "redescribed")
    redescribed = compute_scores_by_class(gzsl.load(tmp_path / "redescribed"), features)
    expected = compute_scores_by_class(model, features)
    assert not torch.allclose(redescribed["=1+1"], expected["=1+1"], atol=0.1)
    added = model.remove_classes("=1+1").add_classes([TEAL_ROW | {"class": "=1+1"}])
    assert_same_scores(redescribed, compute_scores_by_class(added, features), model.classes_)


def test_an_edit_reports_the_class_that_loses_images(toy_problem, capsys):
    model, make_toy_features, labels, _ = toy_problem
    edited = model.add_features(np.array(["29"] * 40), make_toy_features[labels == 3])
    assert list(edited.edits[-1]["costs"]) == ["03"]
    assert "likely to lose images: '03' about" in capsys.readouterr().err
    assert not model.add_features(np.array(["29"] * 40), make_toy_features[labels == 29]).edits[-1][
        "costs"
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["remove-class", "red on skyy"], "did you mean 'red on sky'"),
        (["rename-class", "red on sky", "Blue_on_sky"], "'blue on sky' is in the model already"),
        (["rename-class", "red on sky", " "], "needs a name"),
        (["describe-class", "--name", "red on sky"], "lacks the columns"),
        (["add-images", "red on sky", "absent.png"], "absent.png"),
        (["add-images", "red on sky", ROOT / "stages"], "holds no images"),
        (["adapt", "absent"], "none of the images"),
    ],
)
def test_invalid_edits_write_nothing(trained, tmp_path, capsys, command, message):
    with pytest.raises(SystemExit, match=message):
        cli(capsys, command[0], trained / "models/gzsl", *command[1:], "-o", tmp_path / "new")
    assert not read_directory_bytes(tmp_path)


@pytest.mark.parametrize("name", ["Max", "Count", "Total"])
def test_classes_named_like_aggregates_are_edited(name, tmp_path, capsys, monkeypatch):
    directory = ROOT / "tests/formats/3"
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file, **k: directory / "hub" / file
    )
    cli(capsys, "add-class", directory / "model", "--name", name, "-o", tmp_path / "added")
    description = ["--name", name, "--description", "red on sky"]
    cli(capsys, "describe-class", tmp_path / "added", *description, "-o", tmp_path / "described")
    assert list(gzsl.load(tmp_path / "described").sentences[name]) == ["red on sky"]
    edited = gzsl.load(directory / "model").add_images(name, directory / "image.png")
    assert name in edited.classes_[~edited.classes.unseen]


def test_copies_of_a_file_count_once(model, trained, tmp_path):
    originals = sorted((trained / "shapes/images/파랑").iterdir())[:4]
    duplicate = shutil.copy(originals[0], tmp_path / "copy.png")
    model.add_images("Felix", [*originals, duplicate]).save(tmp_path / "model")
    edited = gzsl.load(tmp_path / "model").add_images("Felix", originals[1])
    assert [(edit["images"], edit["duplicates"]) for edit in edited.edits] == [(4, 1), (0, 1)]


def test_removal_must_leave_two_classes(model):
    with pytest.raises(GzslError, match="needs 2 classes"):
        model.remove_classes(model.classes_[1:])


def test_format_1_supports_edits_that_need_no_exemplars(tmp_path, capsys):
    directory = ROOT / "tests/formats/1/model"
    image = ROOT / "tests/formats/1/image.png"
    old = gzsl.load(directory)
    removed, renamed = old.classes_[~old.classes.unseen][:2]
    old.remove_classes(removed).rename_class(renamed, "z").add_classes([TEAL_ROW]).save(
        tmp_path / "new"
    )
    new = gzsl.load(tmp_path / "new")
    features = old.features(image)
    assert_same_scores(
        compute_scores_by_class(old, features),
        compute_scores_by_class(new, features),
        set(old.classes_[2:]) - {removed, renamed},
    )
    assert cli(capsys, "predict", directory, image).splitlines()[1].endswith(",")
    assert new.familiar(image) is None
    for command in (["adapt", directory], ["add-images", directory, removed]):
        with pytest.raises(SystemExit, match="train it again"):
            cli(capsys, *command, image, "-o", tmp_path / "other")

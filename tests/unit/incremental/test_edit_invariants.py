"""Invariants of edited models: finite values, erased classes, and deduplicated images."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import QUICK_OVERRIDES, ROOT, train_toy_model
from torch.nn.functional import normalize

import gzsl
from gzsl.classifiers import linear
from gzsl.config.params import load_params
from gzsl.datasets.class_table.descriptors import build_numeric_recipe
from gzsl.datasets.readers.precomputed_features import build_image_table
from gzsl.datasets.schema import Classes
from gzsl.datasets.shards import Samples
from gzsl.datasets.splits import make_split
from gzsl.errors import GzslError
from gzsl.inference.verified_files import VerifiedFiles
from gzsl.model.training import train_model
from gzsl.model_selection.folds import make_problems


def fit_named_model(seen_count, image_count):
    """Return (model, features, labels) for two encoders, with 2 unseen classes and 12 rows each."""
    rng = np.random.default_rng(0)
    class_count = seen_count + 2
    labels = np.repeat(np.arange(class_count), 12)
    centres = {name: rng.normal(size=(class_count, 48)) for name in ("backbone", "language")}
    features = {
        name: (values[labels] + 0.5 * rng.normal(size=(len(labels), 48))).astype(np.float32)
        for name, values in centres.items()
    }
    text = normalize(torch.tensor(centres["language"] + 0.3 * rng.normal(size=(class_count, 48))))
    names = np.array([f"{index:02d}" for index in range(class_count)], object)
    unseen = np.arange(class_count) >= seen_count
    descriptors = np.zeros((class_count, 0), np.float32)
    recipe = build_numeric_recipe(descriptors).model_dump()
    texts = {"name": text.float().numpy()}
    classes = Classes(
        names, unseen, np.zeros_like(unseen), descriptors, recipe, texts, {"words": {}}
    )
    is_train = ~unseen[labels] & (np.arange(len(labels)) % 12 < image_count)
    params = load_params(changes=QUICK_OVERRIDES | {"data.test_fraction": 0})
    images = build_image_table(features["backbone"][is_train], names[labels[is_train]])
    images, classes, _ = make_split(images, classes, True, params.data)
    samples = {
        name: Samples.from_split(rows[is_train], images, classes) for name, rows in features.items()
    }
    model = train_model(make_problems(samples, classes, 2), params).model
    return model, model.stack_features(features), labels


@pytest.fixture(scope="module")
def named_problem():
    return fit_named_model(seen_count=8, image_count=6)


@pytest.fixture(scope="module")
def smallest_problem():
    return fit_named_model(seen_count=3, image_count=2)


@pytest.fixture(scope="module")
def toy_problem():
    return train_toy_model()[:3]


def add_rows(model, name, features):
    return model.add_features(np.array([name] * len(features)), features)


def get_image_count(model, name):
    return model.learning.state.photo_count[model.classes.index([name])].item()


def test_adapt_without_exemplars_keeps_the_accuracy(named_problem, tmp_path):
    model, features, labels = named_problem
    pool = features[labels >= 8]
    adapted = model.remove_classes(model.classes_[:8]).adapt_features(pool)
    adapted.save(tmp_path / "model")
    assert adapted.edits[-1]["familiar"] > 0
    predicted = gzsl.load(tmp_path / "model").predict_top_k(pool, 1)[0][:, 0]
    assert predicted.tolist() == (labels[labels >= 8] - 8).tolist()


@pytest.mark.parametrize("fixture", ["smallest_problem", "toy_problem"])
@pytest.mark.parametrize("seed", range(12))
def test_edit_sequences_on_two_classes_stay_finite(request, fixture, seed, tmp_path):
    original, features, _ = request.getfixturevalue(fixture)
    rng = np.random.default_rng(seed)
    seen = original.classes_[~original.classes.unseen]
    unseen = original.classes_[original.classes.unseen]
    retained = [*seen[: seed % 3], *unseen[: 2 - seed % 3]]
    model = original.remove_classes(set(original.classes_) - set(retained))
    for step, edit in enumerate(
        rng.permutation(["adapt", "adapt", "add_image", "replace", "rename"] * 2)
    ):
        name = rng.choice(model.classes_)
        rows = features[rng.integers(len(features), size=rng.choice([1, 1, 2]))]
        if edit == "adapt":
            has_exemplars = len(model.memory.labels) > 0
            pool = model.memory.features[-1:].numpy() if has_exemplars and step % 2 else rows
            model = model.adapt_features(pool)
        elif edit == "add_image":
            model = add_rows(model, name, rows[:1])
        elif edit == "rename":
            model = model.rename_class(name, f"renamed {step}")
        else:
            template = original.classes.select_rows(original.classes.index(unseen[:1]))
            new = replace(template, name=np.array([f"new {step}"], object))
            model = model.add_encoded_classes(new).remove_classes(name)
        assert model.scores(features).isfinite().all(), (step, edit)
    model.save(tmp_path / "model")
    torch.testing.assert_close(
        gzsl.load(tmp_path / "model").scores(features), model.scores(features)
    )


def get_writable_tensors(model):
    member = next(iter(model.experts.values()))
    updater, state = model.learning
    return {
        "head.weight": member.head.weight,
        "gaussian.whitening": member.hybrid.gaussian.whitening,
        "hybrid.embedding": next(member.hybrid.embedding.parameters()).data,
        "hybrid.generator": next(member.hybrid.generator.parameters()).data,
        "memory.cut": model.memory.cut,
        "memory.features": model.memory.features,
        "template.slope": updater.template.slope,
        "state.log_share": state.log_share,
        "classes.text": torch.from_numpy(model.classes.text["name"]),
    }


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_values_are_neither_saved_nor_exported(named_problem, value, tmp_path):
    edited = named_problem[0].rename_class("00", "first")
    invalid_models = {
        "joint.offset": replace(edited, joint=edited.joint.model_copy(update={"offset": value})),
        "edits.0.costs": replace(edited, edits=({"costs": {"01": value}},)),
    }
    for path in get_writable_tensors(edited):
        invalid_models[path] = copy.deepcopy(edited)
        tensor = get_writable_tensors(invalid_models[path])[path]
        tensor[(0,) * tensor.ndim] = value
    for path, model in invalid_models.items():
        for write in (model.save, model.onnx):
            with pytest.raises(GzslError, match=f"NaN or infinite values in .*{path}"):
                write(tmp_path / "output")
    assert not list(tmp_path.iterdir())


def test_a_disabled_threshold_is_saved_but_nan_is_not(named_problem, tmp_path):
    model = named_problem[0]
    replace(model, memory=replace(model.memory, name_cut=torch.tensor(torch.inf))).save(
        tmp_path / "a"
    )
    loaded = gzsl.load(tmp_path / "a")
    assert loaded.memory.name_cut.isinf()
    assert loaded.experts["language"].hybrid.gaussian.descriptor_range.isinf().any()
    invalid = replace(model, memory=replace(model.memory, name_cut=torch.tensor(torch.nan)))
    with pytest.raises(GzslError, match="name_cut"):
        invalid.save(tmp_path / "a", overwrite=True)
    assert gzsl.load(tmp_path / "a").memory.name_cut.isinf()


def test_non_finite_encoder_weights_are_not_saved(tmp_path):
    directory = shutil.copytree(ROOT / "tests/formats/1/model", tmp_path / "source")
    model = gzsl.load(directory)
    tensors = {
        name: tensor.clone()
        for name, tensor in load_file(directory / "backbone.safetensors").items()
    }
    next(iter(tensors.values())).fill_(torch.nan)
    save_file(tensors, directory / "backbone.safetensors")
    encoders = {
        "backbone": VerifiedFiles.from_directory(directory, model.encoders["backbone"].hashes)
    }
    with pytest.raises(GzslError, match=r"encoders\.backbone"):
        replace(model, encoders=encoders).save(tmp_path / "output")


def test_invalid_features_are_rejected(toy_problem):
    model, features, _ = toy_problem
    invalid = features[:2].copy()
    invalid[1, 0] = np.nan
    for edit in (model.adapt_features, lambda rows: add_rows(model, "00", rows)):
        with pytest.raises(GzslError, match="values in the rows '1'"):
            edit(invalid)
    with pytest.raises(GzslError, match="labels has 1 entries and features has 2 rows"):
        model.add_features(np.array(["00"]), features[:2])


def compute_max_cosine(rows, targets):
    return (normalize(rows) @ normalize(targets).T).abs().max().item()


@pytest.mark.parametrize("fixture", ["named_problem", "toy_problem"])
def test_no_stored_row_is_a_removed_class(request, fixture, tmp_path):
    model, features, _ = request.getfixturevalue(fixture)
    exemplars = model.memory.features[model.memory.labels == 2]
    targets = [exemplars, model.learning.state.start[2:3], model.head.weight[2:3]]
    for member, block in zip(
        model.experts.values(), exemplars.split(list(model.widths.values()), 1), strict=True
    ):
        mean = normalize(block).mean(0, keepdim=True)
        targets += [mean, member.hybrid.gaussian.centres[2:3], member.head.weight[2:3]]
    model.remove_classes("02").save(tmp_path / "model")
    for file in (tmp_path / "model").glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            for target in targets:
                if tensor.shape[-1:] == target.shape[1:] and tensor.isfinite().all():
                    rows = tensor.reshape(-1, target.shape[1]).float()
                    assert compute_max_cosine(rows, target) < 0.95, (file.name, name)
    loaded = gzsl.load(tmp_path / "model")
    expected = model.scores(features)[:, model.classes_ != "02"]
    torch.testing.assert_close(loaded.scores(features), expected, atol=1e-4, rtol=1e-4)
    for member in loaded.experts.values():
        assert member.hybrid.gaussian.centres.sum(0).abs().max() < 1e-4


def test_the_regression_no_longer_maps_a_removed_name_to_its_centre(named_problem):
    model = named_problem[0]
    descriptors = torch.tensor(model.classes.stack_descriptors())
    for name, member in model.remove_classes("02").experts.items():
        original = model.experts[name].hybrid.gaussian
        before, after = (
            compute_max_cosine(gaussian.predict(descriptors)[0][2:3], original.centres[2:3])
            for gaussian in (original, member.hybrid.gaussian)
        )
        assert before > 0.98 and after < 0.9


@pytest.mark.parametrize("fixture", ["named_problem", "smallest_problem", "toy_problem"])
def test_a_class_is_added_as_accurately_after_a_removal(request, fixture):
    model, features, labels = request.getfixturevalue(fixture)
    last = model.classes.select_rows(np.array([len(model.classes_) - 1]))
    base = model.remove_classes(last.name)
    remove_first = base.remove_classes("00").add_encoded_classes(last)
    add_first = base.add_encoded_classes(last).remove_classes("00")
    accuracies = [
        (edited.predict_top_k(features[labels > 0], 1)[0][:, 0] == labels[labels > 0] - 1).mean()
        for edited in (remove_first, add_first)
    ]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.02)


def perturb_features(features, distance):
    """Return `features` with noise that gives about this cosine distance."""
    noise = np.random.default_rng(0).normal(size=features.shape)
    scale = np.linalg.norm(features, axis=1, keepdims=True) * (2 * distance / noise.shape[1]) ** 0.5
    return (features + scale * noise).astype(np.float32)


@pytest.mark.parametrize("chunk_size", [2**22, 3000])
def test_a_duplicate_image_counts_once(toy_problem, tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(linear, "_MAX_CHUNK_ELEMENTS", chunk_size)
    model, features, labels = toy_problem
    class_features = features[labels == 29]
    expected = add_rows(model, "29", class_features)
    expected.save(tmp_path / "model")
    same_call = add_rows(
        model, "29", np.vstack([class_features, perturb_features(class_features, 2e-4)])
    )
    later_call = add_rows(
        gzsl.load(tmp_path / "model"), "29", perturb_features(class_features, 0.004)
    )
    for edited in (same_call, later_call):
        assert get_image_count(edited, "29") == 40 == edited.edits[-1]["duplicates"]
        assert edited.memory.features.equal(expected.memory.features)
        torch.testing.assert_close(edited.scores(features), expected.scores(features))


def test_a_training_exemplar_is_not_counted_again(toy_problem, capsys):
    model, features, labels = toy_problem
    edited = add_rows(model, "03", perturb_features(features[labels == 3], 0.002))
    assert get_image_count(edited, "03") == 25 == edited.edits[-1]["images"]
    assert "Skipped 15 of 40 photographs" in capsys.readouterr().err


def test_an_image_of_another_class_counts_for_both(toy_problem, capsys):
    model, features, labels = toy_problem
    class_features = features[labels == 29][:3]
    edited = add_rows(add_rows(model, "29", class_features), "28", class_features)
    assert "also holds for '29': 3" in capsys.readouterr().err
    repeated = add_rows(edited, "28", perturb_features(class_features, 0.002))
    assert [get_image_count(repeated, name) for name in ("28", "29")] == [3, 3]


def test_distinct_images_from_a_fixed_camera_all_count(toy_problem):
    model, features, _ = toy_problem
    frames = perturb_features(np.tile(features[-1], (30, 1)), 0.002)
    edited = add_rows(add_rows(model, "29", frames[:20]), "29", frames[15:])
    assert get_image_count(edited, "29") == 30

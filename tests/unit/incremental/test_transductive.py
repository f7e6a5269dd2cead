"""Adaptation to unlabelled images, and out-of-distribution (OOD) detection."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import STAGES, cli, read_directory_bytes, read_metrics, run_stages, train_toy_model

import gzsl
from gzsl.classifiers import linear
from gzsl.errors import GzslError
from gzsl.incremental import transductive
from gzsl.inference.class_state import PRIOR_PSEUDOCOUNT
from gzsl.metrics.accuracy import compute_harmonic_mean


@pytest.fixture(scope="module")
def toy_problem():
    return train_toy_model()


def compute_h(model, toy_problem):
    _, features, labels, ranks = toy_problem
    correct = model.predict_top_k(features, 1, shares="equal")[0][:, 0] == labels
    unseen = model.classes.unseen[labels]
    return 100 * compute_harmonic_mean(
        *(correct[mask & (ranks >= 30)].mean() for mask in (unseen, ~unseen))
    )


def select_pool(toy_problem, classes=range(30)):
    _, features, labels, ranks = toy_problem
    return features[np.isin(labels, classes) & (ranks >= 15) & (ranks < 30)]


def sample_ood_features(count):
    return np.random.default_rng(1).normal(size=(count, 64)).astype(np.float32) - 1


def test_a_pool_of_every_class_improves_h(toy_problem):
    assert (
        compute_h(toy_problem[0].adapt_features(select_pool(toy_problem)), toy_problem)
        > compute_h(toy_problem[0], toy_problem) + 5
    )


@pytest.mark.parametrize("classes", [range(24), range(0, 30, 2), [0], [29]])
def test_absent_classes_absorb_no_images(toy_problem, classes):
    adapted = toy_problem[0].adapt_features(select_pool(toy_problem, classes))
    assert compute_h(adapted, toy_problem) > compute_h(toy_problem[0], toy_problem) - 2


def test_near_duplicates_of_seen_classes_preserve_h(toy_problem):
    bursts = np.tile(select_pool(toy_problem, range(24)), (5, 1))
    bursts += np.random.default_rng(0).normal(0, 0.05, bursts.shape)
    assert (
        compute_h(toy_problem[0].adapt_features(bursts), toy_problem)
        > compute_h(toy_problem[0], toy_problem) - 3
    )


@given(st.integers(0, 6), st.sampled_from([1, 2, 50]), st.integers(0, 1199))
def test_any_pool_gives_probabilities(toy_problem, unseen, size, start):
    model, features, *_ = toy_problem
    model = model.remove_classes(model.classes_[24 + unseen :])
    adapted = model.adapt_features(features[start : start + size])
    assert adapted.scores(features[::50]).softmax(1).sum(1) == pytest.approx(np.ones(24), abs=1e-4)
    before, after = (
        variant.scores(features[::50], shares="equal")[:, :24] for variant in (model, adapted)
    )
    torch.testing.assert_close(after, before)


def test_ood_images_are_excluded(toy_problem):
    model = toy_problem[0]
    pool = select_pool(toy_problem)
    mixed = model.adapt_features(np.vstack([pool, sample_ood_features(len(pool))]))
    assert mixed.edits[0]["familiar"] <= 1.02 * len(pool)
    assert compute_h(mixed, toy_problem) == pytest.approx(
        compute_h(model.adapt_features(pool), toy_problem), abs=1
    )
    torch.testing.assert_close(
        model.adapt_features(sample_ood_features(5)).scores(pool), model.scores(pool)
    )


def test_priors_follow_the_pool_with_a_lower_bound(toy_problem):
    model, features, labels, _ = toy_problem
    adapted = model.adapt_features(np.tile(select_pool(toy_problem, [0, 1]), (100, 1)))
    shift = (adapted.scores(features[:1]) - adapted.scores(features[:1], shares="equal"))[0]
    assert (shift[:2] > 2).all()
    assert shift.exp().median() == pytest.approx(0.02, rel=0.01) == shift.exp().min()
    assert (adapted.predict_top_k(features[labels == 5], 1)[0] == 5).mean() > 0.5


@pytest.mark.parametrize(("size", "max_log_ratio"), [(1, 0.01), (5, 0.02), (20, 0.25)])
@pytest.mark.parametrize("label", [0, 29])
def test_a_small_pool_of_one_class_barely_changes_the_priors(
    toy_problem, label, size, max_log_ratio
):
    model, features, labels, ranks = toy_problem
    model = model.remove_classes(model.classes_[2:29])
    adapted = model.adapt_features(features[(labels == label) & (ranks >= 15)][:size])
    log_share = adapted.learning.state.log_share
    assert 0 < log_share.max() - log_share.min() < max_log_ratio


def test_costs_include_the_learned_priors(toy_problem, capsys):
    model, features, labels, ranks = toy_problem
    adapted = model.adapt_features(np.tile(select_pool(toy_problem, [0]), (100, 1)))
    assert adapted.edits[-1]["classes"] == []
    hits = [
        np.bincount(labels, (variant.predict_top_k(features, 1)[0][:, 0] == labels) & (ranks >= 15))
        for variant in (model, adapted)
    ]
    most_affected = model.classes_[(1 - hits[1] / hits[0].clip(1)).argmax()]
    assert most_affected in adapted.edits[-1]["costs"]
    assert "--shares equal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("unseen", "withheld", "expected"),
    [
        ([0, 0], [0, 0], [1, 1]),
        ([0, 0], [0, 1], [1, 1]),
        ([0, 0, 1], [0, 1, 0], [1, 1, 1]),
        ([0, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]),
        ([0, 0, 0, 0, 1], [1, 0, 0, 0, 0], [1, 1, 1, 1, 2]),
    ],
)
def test_assumed_priors_with_few_classes(toy_problem, unseen, withheld, expected):
    classes = toy_problem[0].classes.select_rows(np.arange(len(unseen)))
    classes = replace(classes, unseen=np.array(unseen, bool), withheld=np.array(withheld, bool))
    priors = transductive._compute_assumed_priors(classes, classes)
    assert priors.tolist() == pytest.approx(np.array(expected) / sum(expected))


def test_a_later_pool_preserves_earlier_updates(toy_problem):
    first = toy_problem[0].adapt_features(select_pool(toy_problem))
    assert (
        compute_h(first.adapt_features(select_pool(toy_problem, range(24))), toy_problem)
        >= compute_h(first, toy_problem) - 0.5
    )


def test_leave_one_out_logits_match_a_pool_without_the_image(toy_problem):
    model = toy_problem[0]
    updater, state = model.learning
    embeddings = model.embed_features(select_pool(toy_problem))
    pool = transductive._Pool(updater, state, model.classes, embeddings)
    update_weight = torch.linspace(0.3, 1, 30)
    responsibilities = pool.compute_responsibilities(iter([model.head(embeddings)]))
    scores = next(pool.iter_leave_one_out_logits(responsibilities, update_weight))
    reduced_pool = transductive._Pool(updater, state, model.classes, embeddings[:-1])
    responsibilities = reduced_pool.compute_responsibilities(iter([model.head(embeddings[:-1])]))
    pool_fraction = (
        update_weight * responsibilities.counts / (responsibilities.counts + PRIOR_PSEUDOCOUNT)
    )
    expected_state = replace(
        state, pool_sum=update_weight[:, None] * responsibilities.sums, pool_known=pool_fraction
    )
    expected = updater.build_head(expected_state, model.classes)(embeddings[-1:])
    torch.testing.assert_close(scores[-1:], expected, atol=2e-3, rtol=1e-3)


def test_chunk_size_does_not_change_the_scores(toy_problem, monkeypatch):
    unchunked = toy_problem[0].adapt_features(select_pool(toy_problem)).scores(toy_problem[1])
    monkeypatch.setattr(linear, "_MAX_CHUNK_ELEMENTS", 5000)
    chunked = toy_problem[0].adapt_features(select_pool(toy_problem)).scores(toy_problem[1])
    torch.testing.assert_close(chunked, unchunked, atol=2e-3, rtol=1e-3)


def test_is_familiar_accepts_all_classes_and_rejects_ood_images(toy_problem):
    model, features, labels, ranks = toy_problem
    familiar = model.is_familiar(features)
    assert familiar[model.classes.unseen[labels]].mean() >= 0.95 <= familiar[ranks >= 15].mean()
    assert not model.is_familiar(sample_ood_features(200)).any()
    extended = model.add_features(np.array(["29"] * 30), sample_ood_features(30))
    assert extended.is_familiar(sample_ood_features(200)[30:]).mean() > 0.9
    assert not extended.remove_classes("29").is_familiar(sample_ood_features(200)).any()


def test_without_exemplars_or_names_nothing_is_familiar(toy_problem):
    model, features, *_ = toy_problem
    assert not model.remove_classes(model.classes_[:24]).is_familiar(features).any()


def test_a_blank_image_is_familiar_only_if_it_matches_an_exemplar(trained, capsys, tmp_path):
    model = gzsl.load(trained / "models/gzsl")
    lenient = replace(model, memory=replace(model.memory, cut=torch.tensor(-9.0)))
    Image.new("RGB", (40, 30), (250, 10, 130)).save(blank := tmp_path / "blank.jpg")
    images = [blank, trained / "shapes/images/red on sky/0.png"]
    assert lenient.familiar(images).tolist() == [False, True]
    assert lenient.add_images("empty", blank).familiar(blank).all()
    lenient.save(tmp_path / "model")
    rows = cli(capsys, "predict", tmp_path / "model", *images).splitlines()
    assert [row.rpartition(",")[2] for row in rows] == ["familiar", "false", "true"]


@pytest.fixture
def project(trained, tmp_path):
    project = shutil.copytree(trained, tmp_path / "project")
    (project / "pool").mkdir()
    return project


def run_stages_with_pool(project, directory="pool"):
    stages = ["extract_unlabelled", *STAGES[STAGES.index("train_classifier") :]]
    return run_stages(project, {"data.unlabelled": directory}, stages)


def test_the_pipeline_and_the_adapt_command_agree(project, trained, tmp_path, capsys):
    rng = np.random.default_rng(0)
    paths = sorted(project.glob("shapes/images/*/[0-2].png"))
    for index, path in enumerate(paths):  # translated, with new noise
        shifted = np.roll(np.asarray(Image.open(path)), 5, (0, 1)) + rng.normal(0, 9, (32, 32, 3))
        Image.fromarray(shifted.clip(0, 255).astype(np.uint8)).save(project / f"pool/{index}.png")
    cli(capsys, "adapt", trained / "models/gzsl", project / "pool", "-o", tmp_path / "adapted")
    test_directory = project / "shapes/images/파랑"
    shutil.copy(test_directory / "0.png", project / "pool/x-copy.png")
    Image.open(test_directory / "1.png").resize((64, 64), Image.BICUBIC).save(
        project / "pool/x-resized.png"
    )
    (project / "pool/x-broken.png").write_text("no")
    from_pipeline = gzsl.load(run_stages_with_pool(project) / "models/gzsl")
    from_command = gzsl.load(tmp_path / "adapted")
    np.testing.assert_allclose(
        from_pipeline.predict_proba(paths), from_command.predict_proba(paths), atol=0.02
    )
    assert from_pipeline.edits[0]["images"] == len(paths)
    assert read_metrics(project)["without_unlabelled"]["H"] == read_metrics(trained)["H"]
    report = (project / "results/report.html").read_text("utf-8")
    assert "Copies of test images that were left out: 2." in report and "x-broken.png" in report


def test_a_pool_of_test_images_leaves_the_model_unchanged(project, trained):
    run_stages_with_pool(project, "shapes/images/파랑")
    assert read_directory_bytes(project / "models/gzsl") == read_directory_bytes(
        trained / "models/gzsl"
    )


def test_invalid_pool_directories_are_rejected(project):
    with pytest.raises(GzslError, match="must be a folder with images"):
        run_stages_with_pool(project)
    shutil.copytree(project / "shapes/images/파랑", project / "shapes/images/loose")
    with pytest.raises(GzslError, match="would be read as a class"):
        run_stages(project, {"data.unlabelled": "shapes/images/loose"}, ["split"])

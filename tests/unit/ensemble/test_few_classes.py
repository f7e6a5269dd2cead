"""Tasks with few seen classes or few labels: a small task grid, and the parts of the fit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import QUICK_OVERRIDES
from torch.nn.functional import normalize

from benchmarks.grid import TOLERANCE, UNTRAINED, compute_margins, score_grid
from benchmarks.grid_tasks import Cell, FeatureSet, draw_task, list_cells
from benchmarks.runs import problems, train
from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.config.params import load_params
from gzsl.datasets.schema import TEST
from gzsl.datasets.splits import MIN_SEEN_BY_NAME, make_split
from gzsl.estimators import GaussianClassifier, HybridClassifier
from gzsl.model_selection.projection import project_problem

PARAMS = load_params(changes=QUICK_OVERRIDES)


def simulate_feature_set(class_count=24, image_count=40, width=96):
    """Unit features with a large common component, and names that describe their class in part."""
    generator = torch.Generator().manual_seed(0)

    def draw_directions(*shape):
        return normalize(torch.randn(*shape, width, generator=generator), dim=-1)

    labels = torch.arange(class_count).repeat_interleave(image_count)
    centres = draw_directions(2, class_count)
    noise = draw_directions(2, len(labels))
    backbone, language = draw_directions(2, 1) + 0.25 * centres[:, labels] + 0.7 * noise
    text_offset = draw_directions(1)
    names = text_offset + 0.25 * centres[1] + 0.1 * draw_directions(2, class_count)
    codes = text_offset + 0.1 * draw_directions(2, class_count)
    texts = (normalize(text, dim=2) for text in (names, codes))
    return FeatureSet(labels.numpy(), backbone.numpy(), language.numpy(), *texts)


FEATURE_SET = simulate_feature_set()


def draw_split_task(cell, seed=0):
    """Return a task in which only the classes without training images are unseen."""
    task = draw_task(FEATURE_SET, cell, np.random.default_rng(seed))
    settings = PARAMS.data.model_copy(update={"unseen_fraction": 0})
    images, classes, _ = make_split(
        task.images, task.classes, False, settings, min_seen_classes=MIN_SEEN_BY_NAME
    )
    return replace(task, images=images, classes=classes)


def get_rows(model, task, mask):
    return model.stack_features(task.by_encoder(mask)), task.classes.index(task.images.label[mask])


def compute_recalls(model, task):
    features, labels = get_rows(model, task, task.images.split == TEST)
    is_correct = model.predict_top_k(features, 1)[0][:, 0] == labels
    return np.bincount(labels, is_correct) / np.bincount(labels)


def test_no_cell_of_a_small_grid_is_below_the_better_peer():
    cells = [
        cell
        for cell in list_cells()
        if cell.class_count in (2, 3, 5) and cell.label_count in (3, "imbalanced")
    ]
    cells.append(Cell("all", 5, 1 / 3, real_names=True))
    results = score_grid({"simulated": FEATURE_SET}, cells, 6, load_params(changes=UNTRAINED))
    margins = compute_margins(results)
    assert margins.probe.mean() < 90, "the tasks must be hard enough to tell methods apart"
    assert margins.margin.min() >= -TOLERANCE, margins.to_string()


@pytest.mark.parametrize("real_names", [True, False])
def test_two_classes_get_confident_correct_answers(real_names):
    task = draw_split_task(Cell(2, "all", 0, real_names))
    model = train(task, task.classes, PARAMS).model
    features, _ = get_rows(model, task, task.images.split == TEST)
    assert compute_recalls(model, task).min() >= 0.9
    assert model.predict_top_k(features, 1)[1].mean() > 0.85


def test_meaningless_names_get_a_small_text_weight():
    real, meaningless = (
        train(task := draw_split_task(Cell(10, 5, 1 / 3, real_names)), task.classes, PARAMS).model
        for real_names in (True, False)
    )
    assert meaningless.joint.weights["name"][0] < 0.3 * real.joint.weights["name"][0]


def test_large_class_does_not_absorb_classes_of_one_image():
    tasks = [draw_split_task(Cell(5, "imbalanced", 0, False), seed) for seed in range(5)]
    recalls = np.array(
        [compute_recalls(train(task, task.classes, PARAMS).model, task) for task in tasks]
    )
    assert recalls[:, 1:].mean() > 0.5  # the first class is the large one
    assert recalls[:, 0].mean() > 0.5


def test_size_bias_shrinks_as_images_are_added():
    task = draw_split_task(Cell(3, "imbalanced", 0, False))
    model = train(task, task.classes, PARAMS).model
    name = task.classes.name[1]
    features, _ = get_rows(model, task, (task.images.split == TEST) & (task.images.label == name))
    edited = model.add_features(np.full(9, name), features[:9])
    slope = sum(
        model.joint.weights[encoder][1] * member.fitting.size_bias
        for encoder, member in model.experts.items()
    )
    assert float(model.head.bias[1] - model.head.bias[0]) == pytest.approx(slope * (1 - 1 / 20))
    assert slope > 1
    expected = torch.tensor([0, slope * (1 / 10 - 1), 0])
    torch.testing.assert_close(edited.head.bias - model.head.bias, expected)


def test_one_image_per_class_gives_a_model_above_chance():
    task = draw_split_task(Cell(5, 1, 0, False))
    fitted = train(task, task.classes, PARAMS)
    assert fitted.folds.compute_accuracy() is None
    assert compute_recalls(fitted.model, task).mean() > 0.4


@pytest.mark.parametrize("changes", [{"hybrid.method": "basic"}, {"hybrid.anchor": "none"}])
def test_other_architectures_are_trained_on_image_folds(changes):
    task = draw_split_task(Cell(3, "all", 0, True))
    model = train(task, task.classes, load_params(changes=QUICK_OVERRIDES | changes)).model
    assert all(member.fitting.share > 0 for member in model.experts.values())
    assert compute_recalls(model, task).mean() > 0.8


@pytest.mark.parametrize("estimator", [GaussianClassifier, HybridClassifier])
def test_estimators_are_calibrated_on_three_seen_classes(estimator):
    is_used = FEATURE_SET.labels < 3
    features, labels = FEATURE_SET.backbone[is_used], FEATURE_SET.labels[is_used]
    fitted = estimator(dict(enumerate(np.eye(3)))).fit(features[::2], labels[::2])
    accuracy = fitted.score(features[1::2], labels[1::2])
    assert accuracy > 0.85
    assert fitted.predict_proba(features[1::2]).max(1).mean() == pytest.approx(accuracy, abs=0.12)


@pytest.mark.parametrize("encoder", ["backbone", "language"])
def test_projection_keeps_the_scores_of_every_fold(encoder):
    task = draw_split_task(Cell(6, 3, 1 / 3, True))
    problem = problems(task, task.classes, PARAMS)[encoder]
    projected = project_problem(problem)
    assert projected.task.features.shape[1] <= 18

    def compute_scores(fold):
        model = GaussianStatistics(fold.task).fit(GaussianHyperparameters(), for_sampling=False)
        return model.head(fold.task.descriptors, fold.task.unseen)(model.embed(fold.features))

    for kind in ("folds", "image_folds"):
        for fold, expected in zip(getattr(projected, kind), getattr(problem, kind), strict=True):
            torch.testing.assert_close(
                compute_scores(fold), compute_scores(expected), atol=1e-4, rtol=0
            )

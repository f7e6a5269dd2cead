"""Evaluation on the test images. No other module scores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from gzsl.classifiers.linear import LinearHead
from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.schema import NAME, SENTENCES, TEST, Images
from gzsl.ensemble.members import compute_ensemble_embedding
from gzsl.ensemble.weights import build_text_head
from gzsl.metrics import accuracy
from gzsl.metrics.bootstrap import (
    Intervals,
    compute_accuracy_intervals,
    compute_difference_intervals,
    compute_metric_intervals,
)
from gzsl.model.model import Model

_CURVE_POINT_COUNT = 200
_LOG_TITLES = {
    "baseline": "test, Gaussian baseline",
    "zero_shot": "test, plain zero-shot",
    "zero_shot_own_prompt": "test, zero-shot, own prompts",
    "without_unlabelled": "test, without unlabelled",
}


@dataclass(frozen=True)
class Evaluation:
    """The test results of a model and of its reference classifiers."""

    figures: dict[str, Any]  # the model's metrics, and each reference classifier's under its name
    details: dict[str, Any]  # intervals, counts, chance accuracies, and H at the best offset
    predictions: dict[str, np.ndarray]  # columns, with one row for each test image
    curve: list[dict[str, float]]  # the seen-unseen curve; empty if H is undefined


def evaluate_model(
    model: Model,
    baseline: LinearHead,
    images: Images,
    by_encoder: Mapping[str, np.ndarray],
    zero_shot: np.ndarray | None = None,
) -> Evaluation:
    """Score `model` and its reference classifiers on the test rows of `images`.

    `baseline` is the head of the Gaussian baseline. `by_encoder` holds the test rows' features
    `(n, encoder width)`. `zero_shot` holds the plain prompt's text embeddings `(classes, text
    width)`; if it is None, both zero-shot entries have only None values.
    """
    is_test = images.split == TEST
    labels = model.classes.index(images.label[is_test])
    features = model.stack_features(by_encoder)
    targets = torch.from_numpy(labels)
    embeddings = model.embed_features(features)
    margins = model.head.margins(embeddings, targets)
    top_indices, top_probabilities = model.predict_top_k(features, 1, shares="equal")
    predicted = top_indices[:, 0]
    probability = top_probabilities[:, 0]
    correct = predicted == labels

    gaussians = {name: member.hybrid.gaussian for name, member in model.experts.items()}
    baseline_embeddings = compute_ensemble_embedding(
        gaussians, model.joint, torch.from_numpy(features)
    )
    references = {"baseline": baseline.margins(baseline_embeddings, targets)}
    if zero_shot is not None:
        references |= _score_zero_shot(model, zero_shot, by_encoder[LANGUAGE], labels)
    if [record["edit"] for record in model.edits] == ["adapt"]:
        updater, state = model.learning
        unadapted_head = updater.build_head(state.reset_pool(), model.classes)
        references["without_unlabelled"] = unadapted_head.margins(embeddings, targets)

    calibration_error = None
    if len(labels):
        calibration_error = accuracy.compute_calibration_error(probability, correct, margins.weight)
    metrics: dict[str, Any] = _compute_metrics(margins, correct, labels)
    metrics |= accuracy.round_metrics({"ece": calibration_error})
    for name in ("baseline", "zero_shot", "zero_shot_own_prompt"):
        metrics[name] = dict.fromkeys(accuracy.TEST_NAMES)
    has_h = metrics["H"] is not None
    details: dict[str, Any] = {
        "counts": {
            "test_images": len(labels),
            "tested_classes": len(np.unique(labels)),
            "classes": len(model.classes_),
            "unseen_classes": int(model.classes.unseen.sum()),
        },
        "chance": accuracy.round_metrics(accuracy.compute_chance_accuracies(labels)),
        "H_at_best_offset": round(accuracy.compute_best_h(margins), 2) if has_h else None,
        "intervals": _compute_intervals(margins, correct, labels),
        "difference_intervals": {},
    }
    for name, reference in references.items():
        metrics[name] = _compute_metrics(reference, reference.right, labels)
        details[f"{name}_intervals"] = _compute_intervals(reference, reference.right, labels)
        details["difference_intervals"][name] = compute_difference_intervals(
            correct, reference.right, labels, margins.unseen
        )
    predictions = {
        "path": images.path[is_test],
        "label": images.label[is_test],
        "predicted": model.classes_[predicted],
        "unseen": margins.unseen,
        "probability": probability,
    }
    curve = _subsample_curve(margins) if has_h else []
    return Evaluation(metrics, details, predictions, curve)


def _score_zero_shot(
    model: Model, plain_text: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> dict[str, accuracy.SeenUnseenMargins]:
    """Return the margins of the language model alone, with the plain and the model's own prompts.

    If the model has sentences, its own prompts are the names, the sentences or their mean,
    whichever has the highest balanced accuracy. That choice can only understate the model's gain.
    """
    unit_features = normalize(torch.from_numpy(features))

    def compute_margins(text: torch.Tensor) -> accuracy.SeenUnseenMargins:
        head = build_text_head(text, model.head.unseen)
        return head.margins(unit_features, torch.from_numpy(labels))

    def compute_balanced_accuracy(margins: accuracy.SeenUnseenMargins) -> float:
        return accuracy.compute_accuracies(margins.right, labels)["balanced_accuracy"] or 0.0

    texts = [torch.tensor(model.classes.text[NAME])]
    if SENTENCES in model.classes.text:
        sentences = torch.tensor(model.classes.text[SENTENCES])
        texts += [sentences, normalize(texts[0] + sentences)]
    return {
        "zero_shot": compute_margins(torch.tensor(plain_text)),
        "zero_shot_own_prompt": max(map(compute_margins, texts), key=compute_balanced_accuracy),
    }


def _compute_metrics(
    margins: accuracy.SeenUnseenMargins, correct: np.ndarray, labels: np.ndarray
) -> accuracy.Metrics:
    return accuracy.round_metrics(
        accuracy.compute_accuracies(correct, labels) | accuracy.compute_metrics(margins)
    )


def _compute_intervals(
    margins: accuracy.SeenUnseenMargins, correct: np.ndarray, labels: np.ndarray
) -> Intervals:
    return compute_accuracy_intervals(correct, labels) | compute_metric_intervals(margins)


def _subsample_curve(margins: accuracy.SeenUnseenMargins) -> list[dict[str, float]]:
    """Return points of the seen-unseen curve at equal steps of U − S, which is monotonic."""
    offsets, unseen_accuracy, seen_accuracy = accuracy.compute_seen_unseen_curve(margins)
    positions = unseen_accuracy - seen_accuracy
    grid = np.linspace(positions[0], positions[-1], _CURVE_POINT_COUNT)
    indices = np.unique(np.searchsorted(positions, grid).clip(max=len(positions) - 1))
    return [
        {"U": unseen_accuracy[index], "S": seen_accuracy[index], "offset": offsets[index]}
        for index in indices
    ]


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format the content of results/metrics.json for the log, omitting None values."""
    lines = {"test": _format_values(metrics) or "none, as there are no test images"}
    for name, title in _LOG_TITLES.items():
        if text := _format_values(metrics.get(name, {})):
            lines[title] = text
    estimate = metrics["validation"]
    lines["validation estimate"] = _format_values(estimate) or "none, as there are too few labels"
    if estimate["H"] is not None:
        lines["its 90% interval"] = f"H {estimate['H_low']} to {estimate['H_high']}"
    width = max(map(len, lines))
    return "\n".join(f"{title:>{width}}: {text}" for title, text in lines.items())


def _format_values(values: Mapping[str, Any]) -> str:
    names = [name for name in accuracy.TEST_NAMES if values.get(name) is not None]
    return "  ".join(f"{name} {values[name]:<5}" for name in names).rstrip()

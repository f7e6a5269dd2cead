"""The opening sentences and the score table, for classifiers with given predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gzsl.classifiers.linear import LinearHead
from gzsl.datasets.schema import NAME, SENTENCES, TEST, Classes
from gzsl.model import evaluation
from gzsl.report.quality import describe_quality
from gzsl.report.score_table import build_score_table

ESTIMATE = {"U": 60, "S": 68, "H": 63.2, "zsl": 70, "ausuc": 55, "H_low": 41, "H_high": 80}


def evaluate_predictions(
    labels, predicted, plain=None, own_prompt=None, sentences=None, class_count=2, unseen_count=0
):
    """Return (scores, details). `plain`, `own_prompt` and `sentences` are zero-shot predictions.

    Each image's features are a one-hot row, so a weight matrix can give it any prediction.
    """
    names = np.array([f"class {index}" for index in range(class_count)], object)
    unseen = np.arange(class_count) >= class_count - unseen_count

    def create_weights(classes):
        return np.eye(class_count, dtype=np.float32)[np.array(classes, int)].T.copy()

    head = LinearHead(
        torch.tensor(create_weights(predicted)), torch.zeros(class_count), torch.tensor(unseen)
    )
    sources = {NAME: plain if own_prompt is None else own_prompt, SENTENCES: sentences}
    text = {
        name: create_weights(predictions)
        for name, predictions in sources.items()
        if predictions is not None
    }
    model = SimpleNamespace(
        classes=Classes(names, unseen, np.zeros_like(unseen), np.empty((class_count, 0)), {}, text),
        classes_=names,
        head=head,
        experts={},
        joint=None,
        edits=(),
        stack_features=lambda by_encoder: by_encoder["language"],
        embed_features=torch.from_numpy,
        predict_top_k=lambda *_, **__: (
            np.array(predicted, int)[:, None],
            np.ones((len(labels), 1)),
        ),
    )
    image_labels = names[np.array(labels, int)]
    images = SimpleNamespace(
        split=np.full(len(labels), TEST), label=image_labels, path=image_labels
    )
    features = {"language": np.eye(len(labels), dtype=np.float32)}
    plain_text = None if plain is None else create_weights(plain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "compute_ensemble_embedding", lambda gaussians, joint, x: x)
        result = evaluation.evaluate_model(model, head, images, features, plain_text)
    return result.figures | {"validation": ESTIMATE}, result.details


def describe_predictions(*arguments, **options):
    return describe_quality(*evaluate_predictions(*arguments, **options), has_class_table=False)


def add_errors(labels, count, class_count=2):
    """Return `labels` with the first `count` changed to the next class."""
    return (labels + (np.arange(len(labels)) < count)) % class_count


LABELS = np.arange(200) % 2


@settings(max_examples=10)
@given(st.lists(st.integers(1, 60), min_size=2, max_size=4), st.integers(0, 1), st.booleans())
def test_constant_model_is_no_better_than_chance(class_sizes, constant_class, has_unseen):
    count = len(class_sizes)
    labels = np.repeat(np.arange(count), class_sizes)
    always_wrong = add_errors(labels, len(labels), count)
    constant = np.full(len(labels), constant_class)
    sentences = describe_predictions(
        labels, constant, always_wrong, class_count=count, unseen_count=has_unseen
    )
    assert sentences[0].startswith("The model is no better than chance")
    assert "photographs" not in " ".join(sentences)


def test_constant_model_with_high_accuracy():
    labels = np.repeat([0, 1], [95, 5])
    assert describe_predictions(labels, np.zeros(100), labels)[:2] == [
        "The model is no better than chance or than zero-shot: its accuracy is 95.0% and its "
        "balanced accuracy 50.0% on 100 test images.",
        "Always answering the most frequent class has an accuracy of 95.0% and a balanced "
        "accuracy of 50.0%.",
    ]


@pytest.mark.parametrize(
    ("errors", "zero_shot_errors", "expected"),
    [
        (10, 50, "The model's accuracy is 95.0% and its balanced accuracy 95.0% on 200 test"),
        (10, 12, "The model may be no better than zero-shot (the test images are too few to tell)"),
        (10, 10, "The model is no better than zero-shot: its accuracy is 95.0%"),
        (50, 10, "The model is no better than zero-shot: its accuracy is 75.0%"),
        (94, 180, "The model may be no better than chance (the test images are too few to tell)"),
        (94, 10, "The model is no better than zero-shot, and may be no better than chance"),
    ],
)
def test_first_sentence_has_the_verdict(errors, zero_shot_errors, expected):
    sentences = describe_predictions(
        LABELS, add_errors(LABELS, errors), add_errors(LABELS, zero_shot_errors)
    )
    assert sentences[0].startswith(expected)
    assert ("photographs add" in " ".join(sentences)) == ("no better" not in expected)


@pytest.mark.parametrize(("plain_errors", "own_prompt_errors"), [(80, 40), (40, 80)])
def test_gain_is_over_the_better_zero_shot(plain_errors, own_prompt_errors):
    results = evaluate_predictions(
        LABELS, LABELS, add_errors(LABELS, plain_errors), add_errors(LABELS, own_prompt_errors)
    )
    assert results[0]["zero_shot"]["accuracy"] == 100 - plain_errors / 2
    assert results[0]["zero_shot_own_prompt"]["accuracy"] == 100 - own_prompt_errors / 2
    _, zero_shot, gain = describe_quality(*results, has_class_table=False)
    assert zero_shot.endswith("scores 80.0 in balanced accuracy.")
    assert ("own prompts" in zero_shot) == (own_prompt_errors < plain_errors)
    assert gain.startswith("So your photographs add 20.0 points of balanced accuracy")
    assert "and the class table add 20.0" in describe_quality(*results, has_class_table=True)[-1]
    own_prompt_row = build_score_table(*results).rows[2]
    assert "own prompts" in own_prompt_row.title
    assert all(
        low < value == 100 - own_prompt_errors / 2 < high
        for value, (low, high) in own_prompt_row.cells
    )


def test_gain_from_sentences_is_not_attributed_to_photographs():
    first, *_ = describe_predictions(LABELS, LABELS, add_errors(LABELS, 100), sentences=LABELS)
    assert first.startswith("The model is no better than zero-shot:")


def test_higher_accuracy_does_not_hide_a_lower_h():
    labels = np.arange(400) % 10
    never_unseen = np.where(labels == 9, 0, labels)
    zero_shot = add_errors(labels, 120, 10)
    first, second, *remaining = describe_predictions(
        labels, never_unseen, zero_shot, class_count=10, unseen_count=1
    )
    assert first.startswith("The model is no better than zero-shot in H: its accuracy is 90.0%")
    assert "H is 0.0" in second
    assert "+20.0 in balanced accuracy" in remaining[-1] and "−70.0 in H" in remaining[-1]


def test_first_sentence_says_which_classes_it_covers():
    first, *remaining = describe_predictions(
        LABELS, LABELS, add_errors(LABELS, 50), class_count=12, unseen_count=10
    )
    assert first.endswith("cover only the 2 of 12 classes with test images.")
    assert remaining[1].startswith("So, for the tested classes, your photographs add 25.0 points")
    assert remaining[2].endswith("about 63 (90% interval 41 to 80).")


@pytest.mark.parametrize(("predicted", "expected"), [(0, "may be"), (1, "is")])
def test_one_test_image_shows_no_skill(predicted, expected):
    first, *_ = describe_predictions([0], [predicted])
    assert first.startswith(f"The model {expected} no better than chance")
    assert "on 1 test image;" in first


@pytest.mark.parametrize("unseen_count", [0, 1])
def test_no_gain_is_claimed_without_test_images(unseen_count):
    scores, details = evaluate_predictions([], [], [], unseen_count=unseen_count)
    for entry in (scores, scores["baseline"], scores["zero_shot"], scores["zero_shot_own_prompt"]):
        assert entry["accuracy"] is entry["balanced_accuracy"] is None
    first, estimate = describe_quality(scores, details, has_class_table=False)
    assert first.startswith("There are no test images")
    assert ("about 63" if unseen_count else "balanced accuracy at about 68%") in estimate


def test_h_is_not_mentioned_without_unseen_classes():
    results = evaluate_predictions(LABELS, LABELS, add_errors(LABELS, 50))
    table = build_score_table(*results)
    assert table.columns == ["accuracy", "balanced accuracy"]
    text = " ".join([*describe_quality(*results, has_class_table=False), *table.legend])
    assert "unseen" not in text and "H" not in text


def test_missing_estimate_states_the_labels_it_needs():
    scores, details = evaluate_predictions(LABELS, LABELS, class_count=12, unseen_count=10)
    scores["validation"] = dict.fromkeys(ESTIMATE)
    details["estimate_requirements"] = {
        "seen_classes": 5,
        "images_per_class": 8,
        "additional_labels": 1,
    }
    assert describe_quality(scores, details, has_class_table=False)[-1].endswith(
        "gives no estimate: one needs 5 classes with 8 training images each, which is at least 1 "
        "more label."
    )
    details["estimate_requirements"]["seen_classes"] = 13
    assert describe_quality(scores, details, has_class_table=False)[-1].endswith(
        "add 10 test images for each class that has none, which is 100 more labels."
    )
    assert [row.title for row in build_score_table(scores, details).rows] == [
        "This model, test",
        "Gaussian baseline, test",
    ]

"""Leave-one-out predictions as a substitute for test images."""

import pytest
from support import train_toy_model

from gzsl.inference.leave_one_out import predict_leave_one_out


def test_absorption_is_detected_without_test_images():
    """An unseen class with a seen class's weights and bias receives that class's images."""
    model, features, labels, rank = train_toy_model()
    is_training = (labels < 24) & (rank < 15)
    model.head.weight[29] = model.head.weight[3]
    model.head.bias[29] = model.head.bias[3]
    predicted = predict_leave_one_out(model, features[is_training], labels[is_training])
    assert (predicted[labels[is_training] == 3] == 29).mean() > 0.8


def test_leave_one_out_accuracy_matches_test_accuracy():
    model, features, labels, rank = train_toy_model()

    def compute_leave_one_out_accuracy(mask):
        return (predict_leave_one_out(model, features[mask], labels[mask]) == labels[mask]).mean()

    is_training = (labels < 24) & (rank < 15)
    is_test = (labels < 24) & (rank >= 15)
    expected = (model.scores(features[is_test]).argmax(1).numpy() == labels[is_test]).mean()
    assert compute_leave_one_out_accuracy(is_training) == pytest.approx(expected, abs=0.05)
    # With one image per class, no image of the class remains when that one is held out.
    assert compute_leave_one_out_accuracy((labels < 24) & (rank == 0)) < 0.2

"""Class folds and image folds."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_toy_features

from gzsl.classifiers.task import Task
from gzsl.datasets.schema import Classes
from gzsl.datasets.shards import Samples
from gzsl.model_selection.folds import make_folds, make_image_folds

X, Y, TRAIN, DESCRIPTORS = make_toy_features()


def test_class_folds_do_not_train_on_held_out_rows_or_classes():
    withheld = np.arange(30) < 6
    classes = Classes(np.arange(30), np.zeros(30, bool), withheld, np.eye(30, dtype="f"), {})
    folds = make_folds(Samples(X, Y, withheld[Y] | (np.arange(len(Y)) % 5 == 0)), classes, 5)
    assert sum(fold.task.unseen.int() for fold in folds).tolist() == [1] * 30
    for fold in folds:
        assert not set(fold.held_out_rows.tolist()) & set(fold.task.rows.tolist())
        assert not fold.task.unseen[fold.task.labels[fold.task.rows]].any()


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.booleans())
def test_image_folds_keep_every_class_and_hold_out_each_eligible_row_once(sizes, restrict):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = torch.arange(len(labels))
    task = Task(rows[:, None], labels, rows, torch.eye(len(sizes)), torch.zeros(len(sizes)) > 0)
    eligible = rows % 3 == 0 if restrict else rows >= 0
    eligible[np.cumsum(sizes) - 1] &= not restrict  # a tuned backbone has trained on each class
    folds = make_image_folds(task, eligible.numpy() if restrict else None)
    for fold in folds:
        assert labels[fold.task.rows].unique().tolist() == list(range(len(sizes)))
        assert not torch.isin(fold.held_out_rows, fold.task.rows).any()
    expected = rows[eligible & (torch.tensor(sizes)[labels] > 1)].tolist()
    assert sorted(row for fold in folds for row in fold.held_out_rows.tolist()) == expected

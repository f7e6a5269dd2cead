"""The Gaussian classifier's clipping of outlying descriptor values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_toy_features

from gzsl.estimators import GaussianClassifier


@pytest.fixture(scope="module")
def model_and_descriptors():
    features, labels, train, descriptors = make_toy_features()
    model = GaussianClassifier(descriptors).fit(features[train], labels[train]).model_
    return model, torch.tensor(np.array(list(descriptors.values())), dtype=torch.float32)


@given(st.floats(30, 1e12), st.integers(0, 4))
def test_outlier_does_not_dominate_the_descriptor(model_and_descriptors, value, column):
    model, descriptors = model_and_descriptors
    with_outlier = descriptors.clone()
    with_outlier[-1, column] = value
    max_seen_norm = model.standardise_descriptors(descriptors[:24]).norm(dim=1).max()
    assert model.standardise_descriptors(with_outlier)[-1].norm() < 3 * max_seen_norm

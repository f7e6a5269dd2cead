"""The Gaussian estimator in scikit-learn's cross-validation."""

import pytest
from sklearn.model_selection import GroupKFold, cross_val_predict
from support import make_toy_features

from gzsl.errors import GzslError
from gzsl.estimators import GaussianClassifier


def test_cross_validation_over_classes_gives_probabilities():
    features, labels, _, descriptors = make_toy_features()
    options = {"groups": labels, "cv": GroupKFold(3), "method": "predict_proba"}
    probabilities = cross_val_predict(GaussianClassifier(descriptors), features, labels, **options)
    assert (
        probabilities.shape == (len(labels), 30)
        and (probabilities.argmax(1) == labels).mean() > 0.7
    )
    named_descriptors = {f"c{label}": vector for label, vector in descriptors.items()}
    with pytest.raises(GzslError, match="numbered from 0"):
        cross_val_predict(
            GaussianClassifier(named_descriptors),
            features,
            [f"c{label}" for label in labels],
            **options,
        )

"""The scikit-learn estimators."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from support import QUICK_OVERRIDES, make_toy_features

from gzsl.errors import GzslError
from gzsl.estimators import GaussianClassifier, HybridClassifier

X, Y, TRAIN, DESCRIPTORS = make_toy_features()
METHODS = ("embedding", "generation", "basic", "contrastive")
PUBLISHED_SETTINGS = {
    "hybrid.anchor": "none",
    "hybrid.adversary": "wasserstein",
    "hybrid.steps": 400,
    "hybrid.rate": 3e-3,
    "hybrid.folds": 1,
    "hybrid.critic_steps": 3,
}


def build_hybrid_classifier(descriptors=DESCRIPTORS, **settings):
    overrides = {f"hybrid.{name}": value for name, value in settings.items()}
    return HybridClassifier(descriptors, QUICK_OVERRIDES | overrides)


def compute_accuracies(model, features=X, labels=Y, is_training_row=TRAIN):
    """Return the accuracy on unseen classes, and on the held-out rows of seen classes."""
    is_correct = model.predict(features) == labels
    unseen = model.unseen_[labels]
    return is_correct[unseen].mean(), is_correct[~unseen & ~is_training_row].mean()


@pytest.mark.parametrize(
    "estimator",
    [
        GaussianClassifier(DESCRIPTORS),
        build_hybrid_classifier(adversary="logistic"),
        build_hybrid_classifier(adversary="none"),
    ]
    + [build_hybrid_classifier(method=method) for method in METHODS],
)
def test_estimator_follows_the_scikit_learn_contract(estimator):
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    model = clone(estimator).fit(X[TRAIN], Y[TRAIN])
    probabilities = model.predict_proba(X)
    assert list(model.classes_) == list(range(30))
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(1)], model.predict(X))
    refitted = clone(estimator).fit(X[TRAIN], Y[TRAIN])
    np.testing.assert_array_equal(refitted.decision_function(X), model.decision_function(X))
    assert min(compute_accuracies(model)) > 0.5
    with pytest.raises(ValueError, match="features"):
        model.predict(X[:, :3])


@pytest.mark.parametrize("method", METHODS)
def test_published_recipe_learns_from_random_weights(method):
    def compute_zsl_accuracy(steps):
        changes = (
            QUICK_OVERRIDES | PUBLISHED_SETTINGS | {"hybrid.method": method, "hybrid.steps": steps}
        )
        model = HybridClassifier(DESCRIPTORS, changes).fit(X[TRAIN], Y[TRAIN])
        predicted = model.decision_function(X[Y >= 24])[:, 24:].argmax(1) + 24
        return (predicted == Y[Y >= 24]).mean()

    assert compute_zsl_accuracy(0) < 0.35  # chance is 1 in 6
    assert compute_zsl_accuracy(PUBLISHED_SETTINGS["hybrid.steps"]) > 0.6


@pytest.mark.parametrize("batch_size", [1, 2, 1000])
def test_any_batch_size_stays_finite(batch_size):
    assert np.isfinite(
        build_hybrid_classifier(batch_size=batch_size).fit(X[TRAIN], Y[TRAIN]).predict_proba(X)
    ).all()


def test_divergence_names_the_setting():
    with pytest.raises(GzslError, match=r"lower hybrid\.rate"):
        build_hybrid_classifier(rate=1e30).fit(X[TRAIN], Y[TRAIN])


def test_accuracy_is_robust_to_descriptor_scale():
    scaled = {name: vector * [1e5, 1, 1e-3, 1, 20] + 7 for name, vector in DESCRIPTORS.items()}
    assert min(compute_accuracies(build_hybrid_classifier(scaled).fit(X[TRAIN], Y[TRAIN]))) > 0.75


@pytest.mark.parametrize(
    ("class_count", "unseen_count", "image_count"), [(4, 1, 4), (10, 2, 6), (400, 40, 6)]
)
def test_few_or_many_classes_with_few_images(class_count, unseen_count, image_count):
    features, labels, is_training_row, descriptors = make_toy_features(
        class_count, unseen_count, image_count
    )
    model = build_hybrid_classifier(descriptors)
    model.fit(features[is_training_row], labels[is_training_row])
    assert np.mean(compute_accuracies(model, features, labels, is_training_row)) > 0.4


@pytest.mark.parametrize(
    ("descriptors", "message"),
    [
        ({name: DESCRIPTORS[name] for name in range(1, 30)}, "classes '?0'? have no descriptor"),
        (DESCRIPTORS | {7: np.full(5, np.nan)}, "infinite values of the classes '?7'?$"),
        (DESCRIPTORS | {7: np.zeros(4)}, "must be vectors of numbers"),
        (dict.fromkeys(DESCRIPTORS, 1.0), r"each has shape \(\)"),
    ],
)
def test_invalid_descriptors_are_rejected(descriptors, message):
    with pytest.raises(GzslError, match=message):
        GaussianClassifier(descriptors).fit(X[TRAIN], Y[TRAIN])

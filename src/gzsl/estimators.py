"""The classifiers as scikit-learn estimators, for precomputed features."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gzsl.classifiers.gaussian import Gaussian
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.classifiers.linear import LinearHead
from gzsl.config.params import Params, load_params
from gzsl.datasets.backbone_files import BACKBONE
from gzsl.datasets.readers.precomputed_features import build_image_table
from gzsl.datasets.schema import Classes
from gzsl.datasets.shards import Samples
from gzsl.datasets.splits import make_split
from gzsl.ensemble.heads import FitRecord, calibrate_head, fit_baseline
from gzsl.errors import GzslError, format_truncated_list
from gzsl.hybrid.models import Hybrid
from gzsl.model.training import train_model
from gzsl.model_selection.folds import Problem
from gzsl.model_selection.search import choose_hyperparameters

type Descriptors = Mapping[Any, ArrayLike] | pd.DataFrame
type _FittedComponents = tuple[Gaussian | Hybrid, LinearHead, FitRecord]


class _ZeroShotClassifier(ClassifierMixin, BaseEstimator):
    """The input validation and the prediction methods that both estimators share."""

    def __init__(self, descriptors: Descriptors, params: Mapping[str, Any] | None = None) -> None:
        """Store the arguments, which `fit` validates.

        `descriptors` maps every class to its vector, or is a DataFrame indexed by class. `params`
        overrides settings of params.yaml by their dotted names, as in `{"hybrid.steps": 50}`.
        """
        self.descriptors = descriptors
        self.params = params

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit on features `X` `(n, width)` with labels `y` `(n,)`, and return the estimator.

        Classes of `descriptors` that do not occur in `y` are unseen. Raise `GzslError` if a label
        has no descriptor, or if `descriptors` or `params` is invalid.
        """
        features, labels = validate_data(
            self, X, y, dtype=np.float32, order="C", force_writeable=True
        )
        descriptors = _convert_to_mapping(self.descriptors)
        _require_descriptors(labels, descriptors)
        params = load_params(changes={**(self.params or {}), "data.test_fraction": 0})
        self.classes_ = np.array(sorted(descriptors))
        self.unseen_ = ~np.isin(self.classes_, labels)

        matrix = _stack_descriptors(descriptors, self.classes_.tolist())
        classes = Classes(self.classes_, self.unseen_, np.zeros_like(self.unseen_), matrix, {})
        images = build_image_table(features, labels)
        images, classes, _ = make_split(images, classes, True, params.data)
        samples = Samples.from_split(features, images, classes)
        problem = Problem.from_samples(samples, classes, params.hybrid.folds)
        self.model_, self.head_, self.record_ = self._fit_problem(problem, params)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return calibrated logits `(n, classes)` for `X` `(n, width)`, ordered as `classes_`."""
        check_is_fitted(self)
        features = torch.tensor(validate_data(self, X, dtype=np.float32, order="C", reset=False))
        return self.head_(self.model_.embed(features)).numpy()

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return probabilities `(n, classes)` for `X` `(n, width)`, ordered as `classes_`."""
        return torch.from_numpy(self.decision_function(X)).softmax(1).numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable class `(n,)` of each row of `X` `(n, width)`."""
        class_indices = self.decision_function(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def _fit_problem(self, problem: Problem, params: Params) -> _FittedComponents:
        """Return the model that embeds features, its calibrated head, and the record of the fit."""
        raise NotImplementedError


class GaussianClassifier(_ZeroShotClassifier):
    """The closed-form Gaussian classifier, which is the pipeline's baseline."""

    def _fit_problem(self, problem: Problem, params: Params) -> _FittedComponents:
        model = GaussianStatistics(problem.task).fit(choose_hyperparameters(problem))
        head, record, _ = calibrate_head(fit_baseline(problem, model), problem, model)
        return model, head, record


class HybridClassifier(_ZeroShotClassifier):
    """The classifier that the pipeline's stages `train_hybrid` to `train_classifier` fit."""

    def _fit_problem(self, problem: Problem, params: Params) -> _FittedComponents:
        result = train_model({BACKBONE: problem}, params)
        return result.model.experts[BACKBONE].hybrid, result.model.head, result.record


def _convert_to_mapping(descriptors: Descriptors) -> Mapping[Any, ArrayLike]:
    if not isinstance(descriptors, pd.DataFrame):
        return dict(descriptors)
    duplicates = descriptors.index[descriptors.index.duplicated()]
    if len(duplicates):
        raise GzslError(
            f"the descriptors have several rows for {format_truncated_list(duplicates)}: "
            "keep one row for each class"
        )
    return dict(zip(descriptors.index.tolist(), descriptors.to_numpy(), strict=True))


def _require_descriptors(labels: np.ndarray, descriptors: Mapping[Any, ArrayLike]) -> None:
    """Raise `GzslError` unless every class in `labels` is a key of `descriptors`."""
    missing = sorted(set(labels.tolist()) - set(descriptors))
    if not missing:
        return
    message = (
        f"the classes {format_truncated_list(missing)} have no descriptor: "
        "add them to descriptors, or remove their rows from X and y"
    )
    # For probabilities, cross_val_predict replaces the labels with their indices in sorted order.
    if labels.dtype.kind == "i" and 0 <= missing[0] <= missing[-1] < len(descriptors):
        message += ". For probabilities, cross_val_predict needs classes numbered from 0"
    raise GzslError(message)


def _stack_descriptors(descriptors: Mapping[Any, ArrayLike], class_names: list[Any]) -> np.ndarray:
    """Return the matrix `(classes, descriptor width)`, with rows in the order of `class_names`."""
    try:
        matrix = np.array([descriptors[name] for name in class_names], np.float32)
    except (TypeError, ValueError) as error:
        raise GzslError(f"descriptors must be vectors of numbers: {error}") from error
    if matrix.ndim != 2:
        raise GzslError(
            "descriptors must be vectors of finite numbers, "
            f"but each has shape {matrix.shape[1:]}: give one flat vector for each class"
        )
    invalid = [class_names[index] for index in np.flatnonzero(~np.isfinite(matrix).all(axis=1))]
    if invalid:
        raise GzslError(
            "descriptors must be vectors of finite numbers: replace the NaN or infinite values "
            f"of the classes {format_truncated_list(invalid)}"
        )
    return matrix

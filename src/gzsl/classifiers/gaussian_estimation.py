"""Estimation of the Gaussian model, in the symbols of classifiers/gaussian.py."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.gaussian import Gaussian, GaussianHyperparameters, apply_signed_power
from gzsl.classifiers.linear import iter_row_slices
from gzsl.classifiers.task import Task
from gzsl.datasets.schema import TABLE

# With fewer images than about ten times the width, the smallest eigenvalues are underestimated, and
# whitening would amplify their directions. This floor, in mean variances, prevents that.
_WITHIN_SHRINKAGE = 0.3
# Samples should have the covariance of real features, so this floor is only what Cholesky needs.
_SAMPLING_SHRINKAGE = 1e-3
# S residuals span few of the d directions, but a new class has errors in the others too. The drawn
# error is therefore isotropic and measured in this ratio, with the measured total variance.
_ISOTROPIC_RATIO = 2
# A column that is nonzero for one class in hundreds has a tiny standard deviation, and would
# dominate after division by it. This fraction of its range is added to every column's deviation.
_RANGE_FRACTION = 0.1
_RANGE_MARGIN = 1.0  # values are clipped this many ranges outside the range of the seen classes
# The ridge penalty of B, in mean variances. It is strong because text embeddings lie outside the
# principal directions of the images, where a weak penalty fits noise.
_LANGUAGE_MAP_SHRINKAGE = 3.0
_RELATIVE_TOLERANCE = 1e-6  # a smaller relative difference is fp32 rounding error
_EPSILON = 1e-8  # keeps a covariance invertible when all features are equal


@dataclass(frozen=True)
class _DescriptorBasis:
    """The part of a fit that depends only on how the descriptors are standardised."""

    mean: Tensor  # (k,)
    scale: Tensor  # (k,)
    u: Tensor  # U, (S, rank)
    singular_values: Tensor  # s, (rank,)
    vt: Tensor  # Vᵀ, (rank, k)
    prior: Tensor | None  # P, (k, d)
    targets: Tensor  # M − AP, (S, d)


class GaussianStatistics:
    """The sufficient statistics of a task, from which `fit` needs no further pass over features."""

    def __init__(self, task: Task) -> None:
        self.descriptors = task.descriptors[~task.unseen]
        self.source_slices = task.get_source_slices()
        self.text_width = sum(text.shape[1] for text in task.get_text_blocks().values())
        class_means = _compute_class_means(task, task.features)
        self.within_covariance = _compute_within_covariance(
            task, task.features, class_means, task.features, class_means
        )
        self.feature_mean = class_means.mean(0)
        self.centres = class_means - self.feature_mean
        self.language_map = _fit_language_map(task, class_means)
        self.full_width = task.full_width or task.features.shape[1]
        self._basis_cache: dict[tuple[float, ...], _DescriptorBasis] = {}

    def fit(self, hyperparameters: GaussianHyperparameters, for_sampling: bool = True) -> Gaussian:
        """Return the Gaussian model with these `hyperparameters`.

        If `for_sampling` is false, `within_root` and `error_root` are left empty. That is faster,
        and the model can then classify but not sample.
        """
        basis = self._get_basis(hyperparameters)
        u, s, vt = basis.u, basis.singular_values, basis.vt
        class_count, width = self.centres.shape
        ridge = hyperparameters.ridge

        # The leave-one-out residuals e of the ridge regression.
        filter_factors = s.square() / (s.square() + ridge)
        one_minus_leverage = 1 - 1 / class_count - u.square() @ filter_factors
        one_minus_leverage = one_minus_leverage.clamp(min=_RELATIVE_TOLERANCE)
        fitted_targets = (u * filter_factors) @ (u.T @ basis.targets)
        residuals = (basis.targets - fitted_targets) / one_minus_leverage[:, None]

        # W is scaled so that the entries of a whitened feature have a mean variance of 1.
        whitening = self._compute_whitening(residuals, hyperparameters)
        centres = self.centres @ whitening
        within_variance = ((self.within_covariance @ whitening) * whitening).sum()
        total_variance = within_variance + centres.square().sum() / class_count
        scale = (width / total_variance.clamp(min=_EPSILON)).sqrt()
        targets = (centres if basis.prior is None else basis.targets @ whitening) * scale
        whitening = whitening * scale
        centres = centres * scale

        regression = (vt.T * (s / (s.square() + ridge))) @ (u.T @ targets)
        if basis.prior is not None:
            regression += basis.prior @ whitening

        within_root = error_root = torch.empty(0)
        if for_sampling:
            within_covariance = whitening.T @ self.within_covariance @ whitening
            within_root = _compute_root(_shrink_covariance(within_covariance, _SAMPLING_SHRINKAGE))
            # A left-out class has σ² = λ / (1 − h), so these are errors at σ = 1.
            errors = residuals @ whitening * (one_minus_leverage / ridge).sqrt()[:, None]
            error_covariance = _shrink_covariance(errors.T @ errors / class_count, _ISOTROPIC_RATIO)
            error_root = _compute_root(error_covariance / (_ISOTROPIC_RATIO + 1))
        return Gaussian(
            feature_mean=self.feature_mean,
            whitening=whitening.contiguous(),
            descriptor_mean=basis.mean,
            descriptor_scale=basis.scale,
            regression=regression,
            explained=(vt.T * filter_factors.sqrt()).contiguous(),
            centres=centres,
            within_root=within_root,
            error_root=error_root,
            choices=hyperparameters,
            text_width=self.text_width,
            descriptor_range=self._compute_descriptor_range(),
        )

    def _compute_whitening(
        self, residuals: Tensor, hyperparameters: GaussianHyperparameters
    ) -> Tensor:
        """Return W `(d, d)` with WᵀΣW = I, given the leave-one-out `residuals` `(S, d)`."""
        class_count, width = residuals.shape
        residual_covariance = _shrink_covariance(
            residuals.T @ residuals / class_count, hyperparameters.shrinkage, self.full_width
        )
        covariance = _shrink_covariance(self.within_covariance, _WITHIN_SHRINKAGE, self.full_width)
        covariance += hyperparameters.error_weight * residual_covariance
        lower = torch.linalg.cholesky(covariance)
        inverse: Tensor = torch.linalg.solve_triangular(lower, torch.eye(width), upper=False)
        return inverse.T

    def _compute_descriptor_range(self) -> Tensor:
        """Return the lower and upper clipping bounds `(2, k)` of the descriptor columns."""
        low, high = self.descriptors.aminmax(dim=0)
        margin = _RANGE_MARGIN * (high - low)
        margin[len(margin) - self.text_width :] = torch.inf  # text embeddings have unit length
        return torch.stack([low - margin, high + margin])

    def _get_basis(self, hyperparameters: GaussianHyperparameters) -> _DescriptorBasis:
        """Return the basis, which is cached by the hyperparameters that it depends on."""
        weights = [getattr(hyperparameters, f"{source}_weight") for source in self.source_slices]
        key = (hyperparameters.power, hyperparameters.balance, *weights)
        if key not in self._basis_cache:
            self._basis_cache[key] = self._compute_basis(
                hyperparameters.power, hyperparameters.balance, weights
            )
        return self._basis_cache[key]

    def _compute_basis(
        self, power: float, balance: float, source_weights: list[float]
    ) -> _DescriptorBasis:
        descriptors = apply_signed_power(self.descriptors, power, self.text_width)
        std, mean = torch.std_mean(descriptors, dim=0, correction=0)
        regularized_std = std + _RANGE_FRACTION * (descriptors.amax(0) - descriptors.amin(0))
        scale = regularized_std**-balance
        scale[len(scale) - self.text_width :] = 1

        # Constant columns are dropped. The axes of a text embedding are arbitrary, so the columns
        # of a text block are kept or dropped together.
        is_varying = std > _RELATIVE_TOLERANCE * mean.abs()
        for columns in self._get_text_slices():
            is_varying[columns] = is_varying[columns].any()
        scale = torch.where(is_varying, scale, 0.0)

        total_weight = max(sum(source_weights), _EPSILON)
        for columns, weight in zip(self.source_slices.values(), source_weights, strict=True):
            block_std = (std * scale)[columns].norm()  # 0 if the block is constant
            scale[columns] /= block_std.clamp(min=1e-20)
            scale[columns] *= (weight / total_weight) ** 0.5

        standardised = (descriptors - mean) * scale
        u, s, vt = torch.linalg.svd(standardised.double(), full_matrices=False)
        prior, targets = self._fit_prior(standardised)
        return _DescriptorBasis(mean, scale, u.float(), s.float(), vt.float(), prior, targets)

    def _fit_prior(self, standardised: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return P and M − AP. Each text block's β is fitted to the earlier blocks' residuals."""
        if self.language_map is None:
            return None, self.centres
        prior = torch.zeros(standardised.shape[1], len(self.feature_mean))
        residuals = self.centres
        for columns in self._get_text_slices():
            predicted = standardised[:, columns] @ self.language_map
            beta = (predicted * residuals).sum() / (predicted.square().sum() + _EPSILON)
            beta = beta.clamp(min=0)
            prior[columns] = beta * self.language_map
            residuals = residuals - beta * predicted
        return prior, residuals

    def _get_text_slices(self) -> list[slice]:
        return [columns for source, columns in self.source_slices.items() if source != TABLE]


def _compute_class_means(task: Task, features: Tensor) -> Tensor:
    """Return the seen classes' means `(S, width)` of the normalized training rows of `features`."""
    labels = task.get_seen_indices()
    sums = torch.zeros(int((~task.unseen).sum()), features.shape[1])
    for chunk in iter_row_slices(len(labels), features.shape[1]):
        sums.index_add_(0, labels[chunk], normalize(features[task.rows[chunk]]))
    return sums / torch.bincount(labels)[:, None]


def _compute_within_covariance(
    task: Task, x: Tensor, x_means: Tensor, y: Tensor, y_means: Tensor
) -> Tensor:
    """Return the covariance `(x width, y width)` of normalized `x` and `y` about class means."""
    labels = task.get_seen_indices()
    covariance = torch.zeros(x.shape[1], y.shape[1])
    for chunk in iter_row_slices(len(labels), x.shape[1]):
        rows = task.rows[chunk]
        centred_x = normalize(x[rows]) - x_means[labels[chunk]]
        centred_y = centred_x if y is x else normalize(y[rows]) - y_means[labels[chunk]]
        covariance.addmm_(centred_x.T, centred_y, alpha=1 / len(labels))
    return covariance


def _fit_language_map(task: Task, class_means: Tensor) -> Tensor | None:
    """Return B `(text width, d)`, or None if `task` has no language model features."""
    language = task.language
    if language is None:
        return None
    if task.is_language_task():
        return torch.eye(language.shape[1])
    language_means = _compute_class_means(task, language)
    centred_means = (language_means - language_means.mean(0)).T / len(language_means)

    def compute_total_covariance(features: Tensor, means: Tensor) -> Tensor:
        within = _compute_within_covariance(task, language, language_means, features, means)
        return within + centred_means @ means

    covariance = compute_total_covariance(language, language_means)
    covariance = _shrink_covariance(covariance, _LANGUAGE_MAP_SHRINKAGE, task.full_language_width)
    cross_covariance = compute_total_covariance(task.features, class_means)
    language_map: Tensor = torch.linalg.solve(covariance, cross_covariance)
    return language_map


def _compute_root(covariance: Tensor) -> Tensor:
    """Return a matrix L with LᵀL = `covariance`.

    With few rows, rounding can make eigenvalues negative, so that Cholesky fails. Those are
    clipped to 0.
    """
    factor, error_code = torch.linalg.cholesky_ex(covariance)
    if error_code:
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        factor = eigenvectors * eigenvalues.clamp(min=0).sqrt()
    root: Tensor = factor.T.contiguous()
    return root


def _shrink_covariance(
    covariance: Tensor, shrinkage: float, full_width: int | None = None
) -> Tensor:
    """Add `shrinkage` mean variances to the diagonal. The mean is over `full_width` dimensions."""
    mean_variance = covariance.diagonal().sum() / (full_width or len(covariance))
    return covariance + (shrinkage * mean_variance + _EPSILON) * torch.eye(len(covariance))

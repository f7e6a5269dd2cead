"""The closed-form Gaussian model: the baseline, and the initialization of the anchored hybrid.

With S seen classes, feature width d and descriptor width k:

    x        a feature, scaled to unit length                                       (d,)
    M        the seen classes' mean features, minus their own mean m                (S, d)
    A        their standardised descriptors, with the SVD A = U·diag(s)·Vᵀ          (S, k)
    R        (AᵀA + λI)⁻¹AᵀM, the ridge regression of centres on descriptors        (k, d)
    hᵢ       1/S + Σⱼ Uᵢⱼ²·sⱼ²/(sⱼ² + λ), the leverage of class i
    eᵢ       (Mᵢ − AᵢR) / (1 − hᵢ), the leave-one-out residual of class i           (d,)
    Σ        shrink(Cov(x − its class's mean)) + error_weight · shrink(Cov(e))      (d, d)
    W        a whitening, with WᵀΣW a multiple of I                                 (d, d)

Text embeddings share a space with the language model's image features, so they give a prior for the
regression. R is then P + (AᵀA + λI)⁻¹Aᵀ(M − AP), with the prior mean P = β·B on the rows of each
text block. B is the identity for the language model's features. For another encoder it is the ridge
regression of that encoder's features on the language model's, over all training images. The scalar
β ≥ 0 is fitted to M.

shrink(C, t) is C + t·mean(diag C)·I. An unseen class's images are distributed about its predicted
centre with covariance Σ, so W downweights the directions in which centres are hard to predict. A
class with centre c, which is its row of M if it is seen and aR if not, scores cos((x − m)W, cW).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import LinearHead, iter_row_slices

_HUBNESS_NEIGHBOR_COUNT = 2  # seen centres that hubness is averaged over; a single one is noisy


@dataclass(frozen=True)
class GaussianHyperparameters:
    """The data-dependent settings of the Gaussian model. The field names are stored keys.

    The search starts from the defaults, which lie in the middle of its grid.
    """

    ridge: float = 0.1  # λ, relative to the mean squared norm of a descriptor
    balance: float = 0.5  # table columns are divided by this power of their standard deviation
    power: float = 1.0  # table entries are raised to this power, keeping their sign
    error_weight: float = 1.0  # of the residual covariance, relative to the within-class one
    shrinkage: float = 3.0  # added to the residual covariance's diagonal, in mean variances
    crowding: float = 0.15  # the hubness penalty on a class whose centre is close to seen centres
    seen_scale: float = 1.0  # multiplies seen cosines, as measured centres are the more accurate
    # The sources contribute to the variance of a standardised descriptor in these proportions.
    table_weight: float = 1.0
    name_weight: float = 1.0
    sentences_weight: float = 1.0


@dataclass(frozen=True)
class Gaussian:
    """A fitted model, in the symbols of the module docstring. The field names are stored keys."""

    feature_mean: Tensor  # m, (d,)
    whitening: Tensor  # W, (d, d)
    descriptor_mean: Tensor  # (k,)
    descriptor_scale: Tensor  # (k,)
    regression: Tensor  # RW, (k, d): maps standardised descriptors to whitened centres
    explained: Tensor  # V·diag(s/√(s² + λ)), (k, rank): the directions that seen classes span
    centres: Tensor  # MW, (S, d)
    within_root: Tensor  # (d, d): a square root of the whitened within-class covariance
    error_root: Tensor  # (d, d): the same for the error of a predicted centre with σ = 1
    choices: GaussianHyperparameters
    text_width: int = 0  # trailing descriptor columns, to which `power` and `balance` do not apply
    descriptor_range: Tensor | None = None  # (2, k): the bounds of `clip_descriptors`

    @property
    def width(self) -> int:
        """The feature width d."""
        return len(self.feature_mean)

    def whiten(self, features: Tensor) -> Tensor:
        """Return (x − m)W `(n, d)`, where x is `features` `(n, d)` scaled to unit length."""
        return (normalize(features) - self.feature_mean) @ self.whitening

    def unwhiten(self, whitened: Tensor) -> Tensor:
        """Return x `(n, d)`, given `whitened` = (x − m)W."""
        centred: Tensor = torch.linalg.solve(self.whitening, whitened, left=False)
        return centred + self.feature_mean

    def clip_descriptors(self, descriptors: Tensor) -> Tensor:
        """Clip `descriptors` `(classes, k)` to `descriptor_range`, if the model has one.

        A value far outside the seen classes' range would otherwise dominate the prediction.
        """
        bounds = self.descriptor_range
        return descriptors if bounds is None else descriptors.clamp(bounds[0], bounds[1])

    def standardise_descriptors(self, descriptors: Tensor) -> Tensor:
        """Return a `(classes, k)`, which over the seen classes has mean 0 and mean ‖a‖² 1."""
        clipped = self.clip_descriptors(descriptors)
        transformed = apply_signed_power(clipped, self.choices.power, self.text_width)
        return (transformed - self.descriptor_mean) * self.descriptor_scale

    def predict(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted centres aRW `(classes, d)` and their uncertainty σ `(classes,)`.

        Ridge regression is a Gaussian process with a linear kernel and noise λ, whose posterior has
        σ² = ‖a‖² − aAᵀ(AAᵀ + λI)⁻¹Aaᵀ + λ(1 + 1/S).
        """
        standardised = self.standardise_descriptors(descriptors)
        prior_variance = standardised.square().sum(1)
        explained_variance = (standardised @ self.explained).square().sum(1)
        noise_variance = self.choices.ridge * (1 + 1 / len(self.centres))
        variance = (prior_variance - explained_variance).clamp(min=0) + noise_variance
        return standardised @ self.regression, variance.sqrt()

    def compute_centres(self, descriptors: Tensor, unseen: Tensor) -> Tensor:
        """Return whitened centres `(classes, d)`: predicted where `unseen`, otherwise measured."""
        centres, _ = self.predict(descriptors)
        centres[~unseen] = self.centres
        return centres

    def sample_centre_errors(self, descriptors: Tensor, labels: Tensor) -> Tensor:
        """Draw an error `(n, d)` of the predicted centre for each class index in `labels`."""
        classes, inverse = labels.unique(return_inverse=True)
        _, uncertainty = self.predict(descriptors[classes])
        noise = torch.randn(len(labels), len(self.error_root))
        return uncertainty[inverse, None] * (noise @ self.error_root)

    def sample(self, centres: Tensor) -> Tensor:
        """Draw one whitened feature `(n, d)` about each row of `centres` `(n, d)`."""
        return centres + torch.randn_like(centres) @ self.within_root

    def embed(self, features: Tensor) -> Tensor:
        """Return the input `(n, d)` of the cosine head: whitened `features` of unit length."""
        return normalize(self.whiten(features))

    def head(self, descriptors: Tensor, unseen: Tensor) -> LinearHead:
        """Build the cosine head for `descriptors` `(classes, k)` and the mask `unseen`."""
        return build_cosine_head(self.compute_centres(descriptors, unseen), unseen, self.choices)


def build_cosine_head(
    centres: Tensor, unseen: Tensor, hyperparameters: GaussianHyperparameters
) -> LinearHead:
    """Return the head with score(z, c) = scale·cos(z, c) − crowding·hubness(c) for unit vectors z.

    `centres` is `(classes, width)` and `unseen` `(classes,)`. The scale is `seen_scale` for a seen
    class and 1 otherwise. hubness(c) is the mean cosine of c to its nearest other seen centres:
    regression shrinks predicted centres toward seen ones, whose images they would then attract.
    """
    directions = normalize(centres)
    seen_directions = directions[~unseen]
    neighbor_count = min(_HUBNESS_NEIGHBOR_COUNT + 1, len(seen_directions))
    hubness_chunks = []
    for rows in iter_row_slices(len(directions), len(seen_directions)):
        cosines = (directions[rows] @ seen_directions.T).topk(neighbor_count).values
        # The nearest neighbor of a seen centre is that centre itself, which is skipped.
        hubness_chunks.append(
            torch.where(unseen[rows], cosines[:, :-1].mean(1), cosines[:, 1:].mean(1))
        )
    hubness = torch.cat(hubness_chunks).nan_to_num()  # NaN if there is only one seen class
    penalty = hyperparameters.crowding * hubness
    scale = torch.where(unseen, 1.0, hyperparameters.seen_scale)
    return LinearHead(directions * scale[:, None], -penalty, unseen)


def apply_signed_power(descriptors: Tensor, power: float, text_width: int) -> Tensor:
    """Apply sign(a)·|a|^power to `descriptors` `(classes, k)`, except the last `text_width`."""
    if power == 1:
        return descriptors
    table, text = descriptors.tensor_split([descriptors.shape[1] - text_width], dim=1)
    return torch.cat([table.sign() * table.abs() ** power, text], dim=1)

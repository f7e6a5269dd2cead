"""Selection of the encoders that an ensemble keeps, on class folds."""

from collections.abc import Sequence
from functools import cache

from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE
from gzsl.datasets.schema import NAME
from gzsl.ensemble.weights import EnsembleWeights, FoldMembers, fit_ensemble_weights

_ZERO_SHOT_WEIGHTS = EnsembleWeights(weights={NAME: (1.0, 1.0)}, offset=0.0)
_LOSS_TOLERANCE = 0.01  # an encoder is dropped if the loss then rises by at most this fraction


def fit_ensemble(
    folds: Sequence[FoldMembers], encoders: Sequence[str] | None = None
) -> EnsembleWeights:
    """Fit the ensemble weights of `encoders`, by default of those that reduce the loss.

    The text members are kept or dropped together with the language model. A fine-tuned backbone is
    a member only of its leakage-free folds. The other members are then fitted on all `folds` first,
    and those weights are the prior of the fit on the leakage-free folds.
    """
    backbone_folds = [fold for fold in folds if BACKBONE in fold]
    language_members = [name for name in folds[0] if name != BACKBONE]
    is_tuned = len(backbone_folds) < len(folds)

    @cache
    def fit_language_weights() -> EnsembleWeights:
        weights, _ = fit_ensemble_weights(folds, language_members, _ZERO_SHOT_WEIGHTS)
        return weights

    @cache
    def fit_on_backbone_folds(*names: str) -> tuple[EnsembleWeights, float]:
        prior = fit_language_weights() if is_tuned else _ZERO_SHOT_WEIGHTS
        return fit_ensemble_weights(backbone_folds, names, prior)

    def should_drop(encoder: str, remaining_members: Sequence[str]) -> bool:
        if encoders is not None:
            return encoder not in encoders
        # The losses include the prior's penalty, so a few classes cannot drop the language model.
        _, reduced_loss = fit_on_backbone_folds(*remaining_members)
        _, full_loss = fit_on_backbone_folds(BACKBONE, *language_members)
        return reduced_loss <= (1 + _LOSS_TOLERANCE) * full_loss

    if should_drop(BACKBONE, language_members):
        return fit_language_weights()
    if should_drop(LANGUAGE, [BACKBONE]):
        weights, _ = fit_ensemble_weights(backbone_folds, [BACKBONE], None)
    else:
        weights, _ = fit_on_backbone_folds(BACKBONE, *language_members)
    return weights

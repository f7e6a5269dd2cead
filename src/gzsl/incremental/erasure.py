"""Erasing removed classes from the trained parameters that an edited model keeps for later edits.

Rows are overwritten and not deleted, so that `ClassState.origin` stays valid. No score depends on
the overwritten values: an edited model scores with its `ClassState`.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from gzsl.classifiers.gaussian import Gaussian
from gzsl.classifiers.linear import LinearHead
from gzsl.ensemble.members import EncoderMember
from gzsl.inference.class_state import ClassState, EditState, PrototypeUpdater

_RANK_TOLERANCE = 1e-4  # of singular values; standardised descriptors have a mean norm of about 1
_MIN_LEVERAGE = 0.9  # at 1, a least-squares fit reproduces the class's centre exactly


def erase_removed_classes(edit_state: EditState, previous_state: ClassState) -> EditState:
    """Return `edit_state` without the parameters of trained classes absent from its state.

    `previous_state` is the state before the removal.
    """
    updater, state = edit_state
    seen = torch.tensor(~updater.trained.unseen)
    indices = torch.arange(len(seen))
    retained = torch.isin(indices, state.origin)
    # A few-shot class is recorded as unseen, although the regression was fitted on it.
    fitted = seen | torch.isin(indices, previous_state.origin[previous_state.photo_count > 0])
    descriptors = torch.tensor(updater.trained.stack_descriptors())
    members = {}
    template_mean = updater.template.mean.clone()
    for name, member in updater.members.items():
        hybrid = copy.copy(member.hybrid)
        gaussian = _erase_centres(hybrid.gaussian, retained[seen])
        if hybrid.architecture.space != "descriptor":  # where the regression computes the scores
            gaussian = _erase_regression(gaussian, descriptors[fitted], retained[fitted])
        hybrid.gaussian = gaussian
        head = _erase_head_rows(updater, member.head)
        members[name] = EncoderMember(hybrid, head, member.fitting)
        template_mean[updater.blocks[name]] = 0  # only the text blocks are read
    template = replace(updater.template, mean=template_mean)
    return EditState(replace(updater, members=members, template=template), state)


def find_erased_classes(gaussian: Gaussian, unseen: Tensor) -> Tensor:
    """Return a mask, shaped as `unseen`, of the seen classes whose centre is zero."""
    erased = torch.zeros_like(unseen)
    erased[~unseen] = ~gaussian.centres.any(1)
    return erased


def _erase_centres(gaussian: Gaussian, retained: Tensor) -> Gaussian:
    """Zero the centres outside the mask `retained`, and subtract the mean from the others.

    The fitted centres sum to zero, so the negated sum of the others would equal an erased one.
    """
    centres = torch.zeros_like(gaussian.centres)
    centres[retained] = gaussian.centres[retained] - gaussian.centres[retained].mean(0)
    return replace(gaussian, centres=centres)


def _erase_regression(gaussian: Gaussian, descriptors: Tensor, retained: Tensor) -> Gaussian:
    """Project out of the regression each descriptor direction that one erased class alone spans.

    The ridge interpolates such a class, and so maps its descriptor to its centre. `descriptors`
    are those that the regression was fitted on, and `retained` is a mask of them.
    """
    if retained.all():
        return gaussian
    standardised = gaussian.standardise_descriptors(descriptors).double()
    u, s, vt = torch.linalg.svd(standardised - standardised.mean(0), full_matrices=False)
    rank = int((s > _RANK_TOLERANCE).sum())
    leverages = 1 / len(u) + u[:, :rank].square().sum(1)
    interpolated = ~retained & (leverages >= _MIN_LEVERAGE)
    directions = ((u[interpolated, :rank] / s[:rank]) @ vt[:rank]).T  # of the pseudo-inverse
    projected = directions @ (
        torch.linalg.pinv(directions, rtol=1e-6) @ gaussian.regression.double()
    )
    return replace(gaussian, regression=gaussian.regression - projected.float())


def _erase_head_rows(updater: PrototypeUpdater, head: LinearHead) -> LinearHead:
    """Set every row to the seen classes' mean, which an ensemble subtracts from an added class.

    Without an ensemble no row is read again, so all are set to zero.
    """
    weight = torch.zeros_like(head.weight)
    bias = torch.zeros_like(head.bias)
    if updater.ensemble is not None:
        weight[:] = head.weight[~head.unseen].mean(0)
        bias[:] = head.bias[~head.unseen].mean()
    return replace(head, weight=weight, bias=bias)

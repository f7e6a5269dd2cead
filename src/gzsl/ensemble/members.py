"""The members of an ensemble, evaluated as one linear head on concatenated embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.gaussian import Gaussian
from gzsl.classifiers.linear import LinearHead
from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.schema import Classes
from gzsl.ensemble.heads import HeadConfig
from gzsl.ensemble.weights import EnsembleWeights, build_text_head
from gzsl.hybrid.models import Hybrid


@dataclass(frozen=True)
class EncoderMember:
    """The classifier on one encoder's features."""

    hybrid: Hybrid
    head: LinearHead
    fitting: HeadConfig


def build_ensemble_head(
    heads: Mapping[str, LinearHead], ensemble: EnsembleWeights | None, classes: Classes
) -> LinearHead:
    """Combine `heads`, which are keyed by encoder, with the text heads of `classes`.

    If `ensemble` is None, `heads` holds a single head that is already calibrated.
    """
    if ensemble is None:
        return next(iter(heads.values()))
    unseen = torch.tensor(classes.unseen)
    text_heads = {
        source: build_text_head(torch.tensor(text), unseen) for source, text in classes.text.items()
    }
    return ensemble.head(text_heads | dict(heads))


def get_embedding_blocks(
    members: Mapping[str, EncoderMember], ensemble: EnsembleWeights | None
) -> dict[str, slice]:
    """Return the columns of `compute_ensemble_embedding` for each encoder and text source."""
    names = list(ensemble.weights if ensemble else members)
    widths = (
        members[name].hybrid.embedded_width if name in members else members[LANGUAGE].hybrid.width
        for name in names
    )
    bounds = pairwise(accumulate(widths, initial=0))
    return {name: slice(*bound) for name, bound in zip(names, bounds, strict=True)}


def compute_ensemble_embedding(
    models: Mapping[str, Hybrid | Gaussian], ensemble: EnsembleWeights | None, features: Tensor
) -> Tensor:
    """Return the input `(n, total embedding width)` of the head from `build_ensemble_head`.

    `features` `(n, total feature width)` concatenates the encoders' features in the order of
    `models`. The block of a text source is the language model's feature, scaled to unit length.
    """
    widths = [model.width for model in models.values()]
    by_encoder = dict(zip(models, features.split(widths, dim=1), strict=True))
    blocks = [
        models[name].embed(by_encoder[name]) if name in models else normalize(by_encoder[LANGUAGE])
        for name in (ensemble.weights if ensemble else models)
    ]
    return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]

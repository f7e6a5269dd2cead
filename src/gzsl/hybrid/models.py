"""The networks that a hybrid keeps after training: the embedding E and the generator G.

An anchored hybrid learns residuals of the Gaussian model, and a published one follows CE-GZSL. The
attribute names of submodules and persistent buffers are stored keys.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn.functional import normalize

from gzsl.classifiers.gaussian import Gaussian
from gzsl.classifiers.linear import iter_row_slices
from gzsl.errors import GzslError
from gzsl.hybrid.networks import build_mlp, zero_init
from gzsl.hybrid.plugins import load_plugin

Space = Literal["feature", "descriptor", "learned"]
_RANKING_SCALE = 5  # an anchored aᵀE(x) is initially about this multiple of a cosine


class Architecture(BaseModel):
    """The settings needed to rebuild the networks. The field names are stored keys."""

    anchor: Literal["gaussian", "none"]
    space: Space  # in which the classifier works
    generator: Annotated[str, Field(pattern=r"^\w+$")] | None  # a module in hybrid/generators/
    hidden: int  # the width of the hidden layers
    embedding_size: int  # the width of a published hybrid's learned space


class Hybrid(nn.Module, ABC):
    """An embedding and an optional generator, which both work on the output of `preprocess`."""

    def __init__(self, gaussian: Gaussian, architecture: Architecture) -> None:
        super().__init__()
        self.gaussian = gaussian
        self.architecture = architecture
        self.descriptor_width, self.width = gaussian.regression.shape
        self.strength = 1.0  # multiplies the learned residual of an anchored embedding
        self.generator: nn.Module | None = None
        # The weights of a stored generator whose plugin is missing, kept so that they are resaved.
        self.absent_generator: dict[str, Tensor] = {}

    @staticmethod
    def build(gaussian: Gaussian, architecture: Architecture) -> Hybrid:
        """Return an instance of the subclass for `architecture.anchor`, without a generator."""
        subclass = AnchoredHybrid if architecture.anchor == "gaussian" else PublishedHybrid
        return subclass(gaussian, architecture)

    def build_generator(self) -> nn.Module | None:
        """Return an untrained generator, or None if the architecture has none.

        Raise `GzslError` if the generator's plugin cannot be loaded.
        """
        module_name = self.architecture.generator
        return load_plugin("generators", module_name, "Generator")(self) if module_name else None

    @property
    def embedded_width(self) -> int:
        """The width of the output of `map`, `finish` and `embed`."""
        if self.architecture.space == "descriptor":
            return int(self.descriptor_width)
        if self.architecture.space == "learned" and self.architecture.anchor == "none":
            return self.architecture.embedding_size
        return int(self.width)

    @property
    @abstractmethod
    def condition_width(self) -> int:
        """The width of the output of `compute_conditions`."""

    def update_feature_statistics(self, features: Tensor) -> None:
        """Accumulate what `preprocess` needs from a chunk of training `features` `(n, width)`."""

    @abstractmethod
    def preprocess(self, features: Tensor) -> Tensor:
        """Map the encoder's `features` `(n, width)` to the networks' input x `(n, width)`."""

    def convert_to_features(self, whitened: Tensor) -> Tensor:
        """Map samples `(n, width)` of the Gaussian model to the encoder's feature space."""
        return self.gaussian.unwhiten(whitened)

    @abstractmethod
    def preprocess_whitened(self, whitened: Tensor) -> Tensor:
        """Map samples `(n, width)` of the Gaussian model to the networks' input x."""

    @abstractmethod
    def embed_descriptors(self, descriptors: Tensor) -> Tensor:
        """Return the unit vectors a `(classes, descriptor width)` of the descriptor space."""

    @abstractmethod
    def compute_conditions(self, descriptors: Tensor, unseen: Tensor) -> Tensor:
        """Return the conditioning input `(classes, condition_width)` of generator and critic."""

    def generate(self, conditions: Tensor) -> Tensor:
        """Return x̃ = G(a, ε) `(n, width)` for `conditions` `(n, condition_width)`.

        Raise `GzslError` if the model has no generator.
        """
        if self.generator is None:
            raise GzslError(
                "a term needs synthetic features, but hybrid.method has no generator: "
                "choose a method other than 'embedding', or remove the term from hybrid.terms"
            )
        synthetic: Tensor = self.generator(conditions)
        return synthetic.float()

    def compute_critic_input(self, x: Tensor, conditions: Tensor) -> Tensor:
        """Return the critic's input `(..., n, width)` for real or synthetic `x` of that shape."""
        return x

    @abstractmethod
    def map(self, x: Tensor) -> Tensor:
        """Return E(x) `(n, embedded_width)`. In feature space, E is the identity."""

    @torch.no_grad()
    def embed(
        self, features: Tensor, rows: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Map the encoder's `features` to the input `(n, embedded_width)` of the head.

        `rows` `(n,)` indexes `features`, by default all of it. The result is written into `out`
        if that is given.
        """
        if torch.compiler.is_exporting():  # a graph cannot loop over a dynamic number of chunks
            return self.embed_preprocessed(self.preprocess(features))
        if rows is None:
            rows = torch.arange(len(features))
        if out is None:
            out = torch.empty(len(rows), self.embedded_width)
        for chunk in self.iter_chunks(len(rows)):
            out[chunk] = self.embed_preprocessed(self.preprocess(features[rows[chunk]]))
        return out

    def iter_chunks(self, row_count: int) -> Iterator[slice]:
        """Yield slices of `row_count` rows, sized so that the activations have bounded memory."""
        max_width = max(self.width, self.embedded_width, self.architecture.hidden)
        return iter_row_slices(row_count, max_width)

    @torch.no_grad()
    def embed_preprocessed(self, x: Tensor) -> Tensor:
        """Map preprocessed or synthetic `x` `(n, width)` to the input of the head.

        That is E(x), scaled to unit length if the method has a generator and so trains a softmax.
        """
        return normalize(self.map(x)) if self.architecture.generator else self.map(x)


class AnchoredHybrid(Hybrid):
    """A hybrid on whitened features, whose networks are zero-initialized residuals."""

    to_descriptors: Tensor  # (width, descriptor width): the linear part of E in descriptor space

    def __init__(self, gaussian: Gaussian, architecture: Architecture) -> None:
        super().__init__(gaussian, architecture)
        if architecture.space != "feature":
            self.embedding = build_mlp(self.width, architecture.hidden, self.embedded_width)
            zero_init(self.embedding[-1])
        to_descriptors = gaussian.regression.T * _RANKING_SCALE / self.width
        self.register_buffer("to_descriptors", to_descriptors, persistent=False)

    @property
    def condition_width(self) -> int:
        return int(self.width)

    def preprocess(self, features: Tensor) -> Tensor:
        return self.gaussian.whiten(features)

    def preprocess_whitened(self, whitened: Tensor) -> Tensor:
        return whitened

    def embed_descriptors(self, descriptors: Tensor) -> Tensor:
        return normalize(self.gaussian.standardise_descriptors(descriptors))

    def compute_conditions(self, descriptors: Tensor, unseen: Tensor) -> Tensor:
        return self.gaussian.compute_centres(descriptors, unseen)

    def compute_critic_input(self, x: Tensor, conditions: Tensor) -> Tensor:
        return x - conditions

    def map(self, x: Tensor) -> Tensor:
        if self.architecture.space == "feature":
            return x
        residual: Tensor = self.embedding(x)
        anchor = x @ self.to_descriptors if self.architecture.space == "descriptor" else x
        return anchor + self.strength * residual


class PublishedHybrid(Hybrid):
    """A hybrid on min-max scaled features, whose networks are randomly initialized."""

    low: Tensor  # (width,): the minimum of the training features
    high: Tensor  # (width,): their maximum
    lengths: Tensor  # (2,): the sum of their norms, and their count

    def __init__(self, gaussian: Gaussian, architecture: Architecture) -> None:
        super().__init__(gaussian, architecture)
        if architecture.space != "feature":
            self.embedding = nn.Linear(self.width, self.embedded_width)
        self.register_buffer("low", torch.full((self.width,), torch.inf))
        self.register_buffer("high", torch.full((self.width,), -torch.inf))
        self.register_buffer("lengths", torch.zeros(2))

    @property
    def condition_width(self) -> int:
        return int(self.descriptor_width)

    def update_feature_statistics(self, features: Tensor) -> None:
        self.low = torch.minimum(self.low, features.amin(0))
        self.high = torch.maximum(self.high, features.amax(0))
        self.lengths += torch.tensor([features.norm(dim=1).sum(), len(features)])

    def preprocess(self, features: Tensor) -> Tensor:
        return (features - self.low) / (self.high - self.low).clamp(min=1e-6)

    def convert_to_features(self, whitened: Tensor) -> Tensor:
        norm_sum, row_count = self.lengths
        return super().convert_to_features(whitened) * norm_sum / row_count

    def preprocess_whitened(self, whitened: Tensor) -> Tensor:
        return self.preprocess(self.convert_to_features(whitened))

    def embed_descriptors(self, descriptors: Tensor) -> Tensor:
        return normalize(self.gaussian.clip_descriptors(descriptors))

    def compute_conditions(self, descriptors: Tensor, unseen: Tensor) -> Tensor:
        return self.embed_descriptors(descriptors)

    def map(self, x: Tensor) -> Tensor:
        if self.architecture.space == "feature":
            return x
        embeddings: Tensor = self.embedding(x).float()
        return embeddings if self.architecture.space == "descriptor" else embeddings.relu()

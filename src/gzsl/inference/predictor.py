"""The parameters of a trained model, and the one path from images or features to classes.

Encoders and table readers are imported inside the methods that use them. They are slow to import,
and the training stages must not depend on them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from gzsl.classifiers.linear import LinearHead, iter_row_slices
from gzsl.config.runtime import RuntimeSettings
from gzsl.datasets.schema import SENTENCES, Classes, ClassText
from gzsl.datasets.sentences import Sentences
from gzsl.ensemble.members import EncoderMember, build_ensemble_head, compute_ensemble_embedding
from gzsl.ensemble.weights import EnsembleWeights
from gzsl.errors import GzslError, format_suggestion
from gzsl.inference.class_state import EditState, init_class_state
from gzsl.inference.inputs import Sources, convert_to_images
from gzsl.inference.ood import ExemplarStore
from gzsl.inference.verified_files import VerifiedFiles
from gzsl.log import logger
from gzsl.runtime.device import Runtime

if TYPE_CHECKING:
    from gzsl.encoders.base import Encoder
    from gzsl.encoders.extractor import Extractor

Among = Literal["all", "seen", "unseen"] | Iterable[str]
Shares = Literal["learned", "equal"]


@dataclass(frozen=True)
class Predictor:
    """An immutable classifier of images or features.

    The methods share these parameters:

    - `images` is one or many paths, binary files, byte strings, PIL images, arrays or tensors.
    - `features` is an array `(n, width)`, as the method `features` returns it.
    - `among` selects the candidate classes: "all", "seen", "unseen", or a list of class names.
    - `shares` selects the class priors: "learned" from unlabelled images, if the model was adapted
      to any, or "equal".

    An unreadable image or an invalid value of one of these raises `GzslError`.
    """

    classes: Classes
    experts: dict[str, EncoderMember]  # as trained; by encoder, in the order of the feature columns
    joint: EnsembleWeights | None = None  # None without a language model
    # By name, and loaded on first use. Empty for a model trained on precomputed features.
    encoders: dict[str, VerifiedFiles] = field(default_factory=dict)
    runtime: RuntimeSettings | None = None
    memory: ExemplarStore | None = None  # None in formats 1 and 2
    sentences: Sentences = field(default_factory=dict)
    edited: EditState | None = None  # None while the head is the trained one
    edits: tuple[dict[str, Any], ...] = ()  # a record of each edit, with its estimated impact

    def __repr__(self) -> str:
        unseen_count = int(self.classes.unseen.sum())
        seen_count = len(self.classes_) - unseen_count
        return (
            f"<{type(self).__name__}: {seen_count} seen and {unseen_count} unseen classes, "
            f"feature widths {self.widths}, edits: {len(self.edits)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the fields, since the cached extractor is specific to this hardware."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @property
    def classes_(self) -> np.ndarray:
        """The class names, in the order of the columns of `predict_proba`."""
        return self.classes.name

    # Prediction from images.

    def predict(
        self, images: Sources, among: Among = "all", shares: Shares = "learned"
    ) -> np.ndarray:
        """Return the name `(n,)` of the most probable class of each image."""
        indices, _ = self.predict_top_k(self.features(images), 1, among, shares)
        return np.asarray(self.classes_[indices[:, 0]])

    def predict_proba(
        self, images: Sources, among: Among = "all", shares: Shares = "learned"
    ) -> np.ndarray:
        """Return the probabilities `(n, classes)`, which are 0 for classes outside `among`."""
        return self.scores(self.features(images), among, shares).softmax(1).numpy()

    def familiar(self, images: Sources) -> np.ndarray | None:
        """Return a mask `(n,)` of the in-distribution images, or None in formats 1 and 2."""
        features, is_blank = self.extractor.extract_with_blank_mask(convert_to_images(images))
        return self.is_familiar(features, is_blank)

    def embed(self, images: Sources) -> np.ndarray:
        """Return the embeddings `(n, embedding width)` that the linear head scores."""
        return self.embed_features(self.features(images)).numpy()

    # Feature extraction.

    def features(self, images: Sources) -> np.ndarray:
        """Return the encoders' concatenated features `(n, width)`, as the pipeline extracts."""
        return self.extractor(convert_to_images(images))

    @cached_property
    def extractor(self) -> Extractor:
        """The encoders, prepared for the device and precision of `runtime`."""
        from gzsl.encoders.extractor import Extractor

        return Extractor(self.load_encoders(), Runtime.from_settings(self.runtime))

    def load_encoders(self) -> list[Encoder]:
        """Load the encoders. Raise `GzslError` if there are none or their files have changed."""
        if not self.encoders:
            raise GzslError(
                "this model was trained on ready-made features, and has no encoder for images: "
                "pass features to `scores`, or train it on images"
            )
        from gzsl.encoders.factory import load_encoder

        for files in self.encoders.values():
            files.verify()  # the pipeline may have replaced them since the head was loaded
        return [load_encoder(files.directory, name) for name, files in self.encoders.items()]

    @property
    def widths(self) -> dict[str, int]:
        """The feature width of each encoder, in the order of the feature columns."""
        return {name: member.hybrid.width for name, member in self.experts.items()}

    def stack_features(self, by_encoder: Mapping[str, np.ndarray]) -> np.ndarray:
        """Concatenate the entries of `by_encoder` that this model uses into `(n, width)`."""
        blocks = [by_encoder[name] for name in self.experts]
        return np.hstack(blocks) if len(blocks) > 1 else blocks[0]

    # Prediction from features.

    def embed_features(self, features: np.ndarray) -> torch.Tensor:
        """Return the embeddings `(n, embedding width)` that the linear head scores."""
        hybrids = {name: member.hybrid for name, member in self.experts.items()}
        return compute_ensemble_embedding(hybrids, self.joint, self._convert_features(features))

    def _convert_features(self, features: np.ndarray) -> torch.Tensor:
        """Validate the shape of `features`, and return them as a float32 tensor."""
        width = sum(self.widths.values())
        if features.shape[1:] != (width,):
            raise GzslError(f"features must be (rows, {width}), not {features.shape}")
        return torch.from_numpy(np.require(features, np.float32, ["C", "W"]))

    @cached_property
    def head(self) -> LinearHead:
        """The linear map from embeddings to calibrated logits, with equal class priors."""
        if self.edited is not None:
            return self.edited.updater.build_head(self.edited.state, self.classes)
        heads = {name: member.head for name, member in self.experts.items()}
        return build_ensemble_head(heads, self.joint, self.classes)

    def get_head(self, shares: Shares) -> LinearHead:
        """Return the linear head with the class priors `shares`."""
        if shares not in ("learned", "equal"):
            raise GzslError(f"shares must be 'learned' or 'equal', not {shares!r}")
        if shares == "equal" or self.edited is None:
            return self.head
        return replace(self.head, bias=self.head.bias + self.edited.state.log_share)

    def scores(
        self, features: np.ndarray, among: Among = "all", shares: Shares = "learned"
    ) -> torch.Tensor:
        """Return calibrated logits `(n, classes)`, which are -inf for classes outside `among`."""
        logits = self.get_head(shares)(self.embed_features(features))
        return logits.masked_fill_(~self.get_class_mask(among), -torch.inf)

    def get_class_mask(self, among: Among) -> torch.Tensor:
        """Return a mask `(classes,)` of `among`. Raise `GzslError` if it is empty or invalid."""
        if isinstance(among, str):
            unseen = self.classes.unseen
            masks = {"all": np.ones_like(unseen), "seen": ~unseen, "unseen": unseen}
            if among not in masks:
                raise GzslError(
                    f"among={among!r} is invalid: expected 'all', 'seen', 'unseen' or a list "
                    f"such as [{among!r}]"
                )
            if not masks[among].any():
                raise GzslError(
                    f"this model has no {among!r} classes: use among='all' or a list of names"
                )
            return torch.tensor(masks[among])
        names = set(among)
        if unknown_names := sorted(names - set(self.classes_), key=str):
            suggestion = format_suggestion(str(unknown_names[0]), self.classes_)
            raise GzslError(f"the model has no class {unknown_names[0]!r}{suggestion}")
        if not names:
            raise GzslError("the list of classes is empty: give at least one class name")
        return torch.tensor([name in names for name in self.classes_])

    def predict_top_k(
        self, features: np.ndarray, k: int, among: Among = "all", shares: Shares = "learned"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the probabilities, both `(n, k)`, of the most probable classes.

        `k` is limited to the number of classes in `among`.
        """
        is_candidate = self.get_class_mask(among)
        k = min(k, int(is_candidate.sum()))
        # Preallocated, since small results between large temporary logits would fragment the heap.
        indices = np.empty((len(features), k), np.int64)
        probabilities = np.empty((len(features), k), np.float32)
        for rows in iter_row_slices(len(features), len(self.classes_)):
            logits = self.scores(features[rows], "all", shares)
            top = logits.masked_fill_(~is_candidate, -torch.inf).softmax(1).topk(k)
            indices[rows] = top.indices.numpy()
            probabilities[rows] = top.values.numpy()
        return indices, probabilities

    def is_familiar(
        self, features: np.ndarray, blank: np.ndarray | bool = False
    ) -> np.ndarray | None:
        """Return a mask `(n,)` of the in-distribution rows, or None in formats 1 and 2.

        `blank` is a mask `(n,)` of the single-color images, or one value for all rows.
        """
        if self.memory is None:
            return None
        return self.memory.is_familiar(
            self._convert_features(features), self.widths, self.classes, torch.tensor(blank)
        ).numpy()

    # Class descriptions.

    @cached_property
    def attribute_names(self) -> list[str]:
        """The names of the leading descriptor columns, which encode the table's attributes."""
        from gzsl.datasets.class_table.descriptors import Recipe

        return Recipe(**self.classes.recipe).attributes

    @property
    def prompt_names(self) -> dict[str, str]:
        """The text that stood for each class name in the prompts.

        A renamed class has no entry, and formats 1 and 2 have none at all.
        """
        prompt_names: dict[str, str] = (self.classes.language or {}).get("words", {})
        return prompt_names

    def embed_class_texts(
        self, names: np.ndarray, class_texts: list[ClassText]
    ) -> tuple[dict[str, np.ndarray], Sentences]:
        """Embed the `class_texts` of the classes `names` with the model's text tower and prompts.

        Return the embeddings `(classes, text width)` by text source, and those of each class's
        sentences. Both are empty without a language model.
        """
        language = self.classes.language
        if language is None:
            return {}, {}
        from gzsl.encoders.text.class_embeddings import (
            embed_classes,
            embed_sentences,
            memoize_embeddings,
        )
        from gzsl.encoders.text.tower import TextTower
        from gzsl.io.language_files import LanguageFiles

        tower = TextTower(LanguageFiles(**language["files"]))
        runtime = Runtime.from_settings(self.runtime)
        prompt_names = {name: text.name for name, text in zip(names, class_texts, strict=True)}
        for collision in tower.tokenizer.describe_collisions(self.prompt_names | prompt_names):
            logger.warning(collision)
        embed_texts = memoize_embeddings(partial(tower, device=runtime.device, dtype=runtime.dtype))
        has_sentences = SENTENCES in self.classes.text
        embeddings = embed_classes(embed_texts, class_texts, language["prompts"], has_sentences)
        return embeddings, embed_sentences(embed_texts, names, class_texts)

    # The state that edits start from.

    @cached_property
    def learning(self) -> EditState:
        """The prototype updater and the per-class state, initialised if the model is unedited."""
        if self.edited is not None:
            return self.edited
        return init_class_state(self.classes, self.experts, self.joint, self.memory)

    def require_exemplars(self, purpose: str) -> ExemplarStore:
        """Return the exemplars, or raise a `GzslError` that names the input `purpose`."""
        if self.memory is None:
            raise GzslError(
                "this model was trained by an earlier gzsl, and lacks the exemplars that are "
                f"needed to learn from {purpose}: train it again"
            )
        return self.memory

"""Explanations of why a model scores one class above another."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.schema import NAME, SENTENCES
from gzsl.errors import GzslError
from gzsl.inference.predictor import Predictor


def explain_pairs(
    model: Predictor, features: np.ndarray, pairs: np.ndarray, count: int
) -> list[list[str]]:
    """Return up to `count` reasons for each row of `features` `(n, width)`.

    The first two columns of `pairs` are class indices, and the reasons favour the first over the
    second. They are attributes if any apply, otherwise sentences, and otherwise similar classes.
    Raise `GzslError` if `pairs` has fewer than two columns.
    """
    if pairs.shape[1] < 2:
        raise GzslError(
            f"an explanation compares two classes, but the candidate count is {pairs.shape[1]}: "
            "select at least two classes"
        )
    blocks = torch.tensor(features, dtype=torch.float32).split(list(model.widths.values()), dim=1)
    language_features = dict(zip(model.widths, blocks, strict=True)).get(LANGUAGE)
    explanations = zip(
        _explain_by_attributes(model, blocks[0], pairs, count),
        _explain_by_sentences(model, language_features, pairs, count),
        _explain_by_similar_classes(model, features, pairs[:, 0], count),
        strict=True,
    )
    return [attributes or sentences or similar for attributes, sentences, similar in explanations]


def _explain_by_attributes(
    model: Predictor, features: Tensor, pairs: np.ndarray, count: int
) -> list[list[str]]:
    """Return the attributes with the largest positive contributions to the score difference.

    In the first encoder's Gaussian model, that difference is a sum over attributes of (the
    difference between the classes' values) · (the image's projection on the attribute).
    """
    names = model.attribute_names
    gaussian = next(iter(model.experts.values())).hybrid.gaussian
    first_descriptors = torch.tensor(model.classes.select_rows(pairs[:, 0]).stack_descriptors())
    second_descriptors = torch.tensor(model.classes.select_rows(pairs[:, 1]).stack_descriptors())
    differences = gaussian.standardise_descriptors(
        first_descriptors
    ) - gaussian.standardise_descriptors(second_descriptors)
    contributions = differences * (gaussian.whiten(features) @ gaussian.regression.T)
    top_columns = contributions[:, : len(names)].topk(min(count, len(names))).indices.tolist()
    return [
        [
            ("more " if differences[row, column] > 0 else "less ") + names[column]
            for column in columns
            if contributions[row, column] > 0
        ]
        for row, columns in enumerate(top_columns)
    ]


def _explain_by_sentences(
    model: Predictor, features: Tensor | None, pairs: np.ndarray, count: int
) -> list[list[str]]:
    """Return the first class's sentences that match the image better than any text of the second.

    `features` are those of the language model, or None if the model has none.
    """
    if features is None:
        return [[] for _ in pairs]
    class_embeddings = model.classes.text.get(SENTENCES, model.classes.text[NAME])
    explanations = []
    for image, (first, second) in zip(normalize(features).numpy(), pairs[:, :2], strict=True):
        first_sentences = model.sentences.get(model.classes_[first], {})
        second_sentences = model.sentences.get(model.classes_[second], {})
        second_embeddings = list(second_sentences.values()) or [class_embeddings[second]]
        threshold = max(image @ embedding for embedding in second_embeddings)
        cosines = {sentence: image @ embedding for sentence, embedding in first_sentences.items()}
        ranked = sorted(cosines.items(), key=lambda item: -item[1])
        explanations.append([sentence for sentence, cosine in ranked[:count] if cosine > threshold])
    return explanations


def _explain_by_similar_classes(
    model: Predictor, features: np.ndarray, predicted: np.ndarray, count: int
) -> list[list[str]]:
    """Return the highest-scoring classes other than the class indices `predicted` `(n,)`."""
    rankings, _ = model.predict_top_k(features, count + 1, shares="equal")
    return [
        [f"like {model.classes_[index]}" for index in ranking[ranking != predicted_index][:count]]
        for ranking, predicted_index in zip(rankings, predicted, strict=True)
    ]

"""Selection of prompt templates for class names, on images of the seen classes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from gzsl.datasets.sampling import draw_within_class_ranks
from gzsl.metrics.accuracy import compute_class_weights

EmbedText = Callable[[Sequence[str]], Tensor]  # texts to unit vectors (len(texts), width)
DEFAULT_PROMPT = "a photo of a {}."
NAME_ONLY_PROMPT = "{}"
_CATEGORIES = (
    "animal, pet, bird, fish, insect, reptile, plant, flower, tree, mushroom, fruit, food, drink, "
    "car, vehicle, aircraft, boat, traffic sign, logo, symbol, building, place, room, landscape, "
    "furniture, clothing, tool, electronic device, product, toy, musical instrument, sport, "
    "activity, mineral, material, defect, disease"
)
_IMAGE_STYLES = (
    "a satellite photo",
    "an aerial photo",
    "a microscope image",
    "a medical scan",
    "a drawing",
    "a painting",
    "a screenshot",
    "a scanned document",
    "a texture",
)
# Prompts that name a domain, each with a caption that measures how well the images match it.
_CAPTION_BY_DOMAIN_PROMPT = {
    f"a photo of a {{}}, a type of {category}.": f"a photo of a {category}."
    for category in _CATEGORIES.split(", ")
} | {f"{style} of {{}}.": f"{style}." for style in _IMAGE_STYLES}
_DOMAIN_CANDIDATE_COUNT = 2
_MAX_CLASSES = 200
_MAX_IMAGES_PER_CLASS = 20
_LOGIT_SCALES = (12.5, 18, 25, 35, 50, 70, 100, 140, 200, 280)  # CLIP and SigLIP use about 100


def fill_prompt(prompt: str, names: Sequence[str]) -> list[str]:
    """Return `prompt` with `{}` replaced by each of `names`."""
    return [prompt.replace("{}", name) for name in names]


def choose_prompts(
    embed_text: EmbedText, names: Sequence[str], features: np.ndarray, labels: np.ndarray
) -> list[str]:
    """Return the prompts whose mean embedding best classifies a fixed sample of the images.

    `features` are `(rows, width)`, and `labels` `(rows,)` index `names`. The candidates are
    `DEFAULT_PROMPT`, `NAME_ONLY_PROMPT` and the two domain prompts whose captions
    are closest to the mean image.
    """
    rng = np.random.default_rng(0)
    class_indices = np.sort(rng.permutation(np.unique(labels))[:_MAX_CLASSES])
    ranks = draw_within_class_ranks(labels, rng)
    sample_mask = np.isin(labels, class_indices) & (ranks < _MAX_IMAGES_PER_CLASS)
    sample_features = normalize(torch.from_numpy(features[sample_mask]))
    sample_labels = np.searchsorted(class_indices, labels[sample_mask])
    sample_names = [names[index] for index in class_indices]

    domain_prompts = list(_CAPTION_BY_DOMAIN_PROMPT)
    caption_scores = embed_text(list(_CAPTION_BY_DOMAIN_PROMPT.values())) @ sample_features.mean(0)
    top_indices = caption_scores.topk(_DOMAIN_CANDIDATE_COUNT).indices
    candidates = [
        DEFAULT_PROMPT,
        NAME_ONLY_PROMPT,
        *(domain_prompts[index] for index in top_indices),
    ]
    embeddings = {prompt: embed_text(fill_prompt(prompt, sample_names)) for prompt in candidates}
    return select_prompt_subset(embeddings, sample_features, sample_labels)


def select_prompt_subset(
    embeddings: Mapping[str, Tensor], features: Tensor, labels: np.ndarray
) -> list[str]:
    """Return the prompts whose mean embedding has the lowest class-balanced cross-entropy.

    `embeddings` are `(classes, width)` by prompt, `features` are unit vectors `(rows, width)`, and
    `labels` are `(rows,)`. Each subset is scored at its best logit scale. Unlike accuracy,
    cross-entropy also ranks prompts that all classify without error.
    """
    row_weights = torch.from_numpy(compute_class_weights(labels, np.zeros(len(labels), bool)))
    targets = torch.from_numpy(labels)

    def compute_loss(prompts: tuple[str, ...]) -> float:
        mean_embeddings = torch.stack([embeddings[prompt] for prompt in prompts]).mean(0)
        cosines = features @ normalize(mean_embeddings).T
        losses_by_scale = (
            cross_entropy(scale * cosines, targets, reduction="none") for scale in _LOGIT_SCALES
        )
        return min(float((losses * row_weights).sum()) for losses in losses_by_scale)

    subset_sizes = range(1, len(embeddings) + 1)
    subsets = [subset for size in subset_sizes for subset in combinations(embeddings, size)]
    return list(min(subsets, key=compute_loss))

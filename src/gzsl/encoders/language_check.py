"""Validation of a language model before any image is extracted."""

from collections.abc import Sequence

import torch

from gzsl.datasets.schema import ClassText
from gzsl.encoders.open_clip_encoder import OpenClipEncoder
from gzsl.encoders.text.tower import TextTower
from gzsl.errors import GzslError
from gzsl.io.language_files import CONFIG, REMEDY, LanguageFiles


@torch.no_grad()
def check_language_model(
    files: LanguageFiles, class_names: Sequence[str], class_texts: Sequence[ClassText]
) -> list[str]:
    """Run both towers on one input, and return notes on classes that get the same tokens.

    `class_texts` has one entry for each of `class_names`. Raise `GzslError` if the model in
    `files` cannot be loaded, fails to run, or returns non-finite values.
    """
    encoder = OpenClipEncoder.from_pretrained(files)
    text_tower = TextTower(files)
    size = encoder.spec.size
    try:
        image_features = encoder(torch.zeros(1, size, size, 3, dtype=torch.uint8))
        text_features = text_tower([class_texts[0].name], torch.device("cpu"), torch.float32)
        similarity = image_features @ text_features.T
    except (RuntimeError, AssertionError, AttributeError, TypeError, IndexError) as error:
        raise GzslError(
            f"{files.get(CONFIG)} gives a model that fails to run ({str(error)[:400]}): {REMEDY}"
        ) from error
    if not similarity.isfinite().all():
        raise GzslError(f"{files.get_weights()} gives features that are not finite: {REMEDY}")
    words_by_class = {name: text.name for name, text in zip(class_names, class_texts, strict=True)}
    return text_tower.tokenizer.describe_collisions(words_by_class)

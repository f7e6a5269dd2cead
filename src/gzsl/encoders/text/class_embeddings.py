"""Text embeddings of the classes' names and sentences."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.datasets.schema import NAME, SENTENCES, ZERO_SHOT, Classes, ClassText
from gzsl.datasets.sentences import Sentences
from gzsl.datasets.shards import Samples
from gzsl.encoders.text.prompts import DEFAULT_PROMPT, EmbedText, choose_prompts, fill_prompt
from gzsl.errors import format_truncated_list
from gzsl.io.language_files import LanguageFiles
from gzsl.log import logger


def add_text_embeddings(
    classes: Classes,
    class_texts: Sequence[ClassText],
    files: LanguageFiles,
    prompt: str | None,
    samples: Samples,
    embed_text: EmbedText,
) -> tuple[Classes, Sentences]:
    """Return `classes` with `text` and `language` set, and the embedding of each sentence.

    Args:
        classes: The class table.
        class_texts: The name and the sentences of each class, in the order of `classes`.
        files: The language model, which is recorded in the table.
        prompt: A template that contains `{}`, or None to select templates on `samples`.
        samples: Image features of seen classes, from the same language model.
        embed_text: The language model's text embedding function.
    """
    embed_text = memoize_embeddings(embed_text)
    names = [class_text.name for class_text in class_texts]
    if prompt:
        prompts = [prompt]
    else:
        prompts = choose_prompts(embed_text, names, samples.features, samples.labels)
    logger.info(f"prompts: {format_truncated_list(prompts)}")
    with_sentences = any(class_text.sentences for class_text in class_texts)
    embeddings = embed_classes(embed_text, class_texts, prompts, with_sentences)
    zero_shot_prompt = prompt or DEFAULT_PROMPT
    embeddings[ZERO_SHOT] = embed_text(fill_prompt(zero_shot_prompt, names)).numpy()
    language = {
        "files": asdict(files),
        "prompts": prompts,
        "zero_shot": zero_shot_prompt,
        "words": dict(zip(classes.name, names, strict=True)),
    }
    sentences = embed_sentences(embed_text, classes.name, class_texts)
    return replace(classes, text=embeddings, language=language), sentences


def embed_sentences(
    embed_text: EmbedText, class_names: np.ndarray, class_texts: Sequence[ClassText]
) -> Sentences:
    """Return `{class name: {sentence: embedding}}` for the classes that have sentences."""
    return {
        name: dict(zip(text.sentences, embed_text(text.sentences).numpy(), strict=True))
        for name, text in zip(class_names, class_texts, strict=True)
        if text.sentences
    }


def embed_classes(
    embed_text: EmbedText,
    class_texts: Sequence[ClassText],
    prompts: Sequence[str],
    with_sentences: bool,
) -> dict[str, np.ndarray]:
    """Return unit vectors `(len(class_texts), width)` under `NAME`, and possibly `SENTENCES`.

    A name's embedding is the normalized mean over `prompts`. With `with_sentences`, `SENTENCES`
    holds the normalized mean of each class's sentences, or its name embedding if it has none.
    Otherwise that mean is added to the name embedding, with the weight of one prompt.
    """
    names = [text.name for text in class_texts]
    prompt_sums = torch.stack([embed_text(fill_prompt(prompt, names)) for prompt in prompts]).sum(0)
    all_sentences = [sentence for text in class_texts for sentence in text.sentences]
    sentence_counts = [len(text.sentences) for text in class_texts]
    sentences_by_class = embed_text(all_sentences).split(sentence_counts)
    sentence_means = normalize(torch.stack([rows.sum(0) for rows in sentences_by_class]))
    if not with_sentences:
        return {NAME: normalize(prompt_sums + sentence_means).numpy()}
    has_sentences = torch.tensor(sentence_counts)[:, None] > 0
    name_embeddings = normalize(prompt_sums)
    return {
        NAME: name_embeddings.numpy(),
        SENTENCES: torch.where(has_sentences, sentence_means, name_embeddings).numpy(),
    }


def memoize_embeddings(embed_text: EmbedText) -> EmbedText:
    """Wrap `embed_text` so that it embeds each distinct text only once."""
    embedding_by_text: dict[str, Tensor] = {}

    def embed_memoized(texts: Sequence[str]) -> Tensor:
        new_texts = [text for text in dict.fromkeys(texts) if text not in embedding_by_text]
        new_embeddings = embed_text(new_texts)
        if not texts:
            return new_embeddings  # (0, width)
        embedding_by_text.update(zip(new_texts, new_embeddings, strict=True))
        return torch.stack([embedding_by_text[text] for text in texts])

    return embed_memoized

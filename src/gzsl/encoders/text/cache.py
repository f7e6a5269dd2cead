"""Caching of text embeddings, so that a run with unchanged texts does not load the text tower."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gzsl.encoders.base import Encoder
from gzsl.encoders.cache import CachedFeatures, FeatureCache, compute_encoder_key
from gzsl.encoders.text.prompts import EmbedText
from gzsl.io.files import hash_file, hash_json
from gzsl.runtime.device import Runtime

# The modules that determine a text embedding and that the encoder key does not cover.
_TEXT_CODE = ("open_clip_files.py", "text/tower.py", "text/tokenizer.py")


def build_cached_embedder(
    encoder: Encoder, runtime: Runtime, cache: FeatureCache | None
) -> EmbedText:
    """Return `encoder.embed_text`, backed by `cache` unless that is None.

    An entry is keyed by its whole batch, because the other texts can affect its rounding.
    """
    if cache is None:
        return encoder.embed_text
    encoders_directory = Path(__file__).parents[1]
    code_hash = hash_json(*(hash_file(encoders_directory / name) for name in _TEXT_CODE))
    encoder_key = compute_encoder_key(encoder, runtime)
    text_key = hash_json(encoder_key, code_hash, version("tokenizers"))[:32]

    def embed_text(texts: Sequence[str]) -> Tensor:
        if not texts:
            return torch.empty(0, encoder.width)
        batch_hash = hash_json(*texts)
        digests = [hash_json(batch_hash, row) for row in range(len(texts))]
        cached = CachedFeatures(cache, text_key, digests)
        embeddings = cached.read(digests)
        if len(embeddings) < len(digests):
            embeddings = dict(zip(digests, encoder.embed_text(texts).numpy(), strict=True))
            cached.write(embeddings)
        return torch.from_numpy(np.stack([embeddings[digest] for digest in digests]))

    return embed_text

"""Embedding of class descriptions with a sentence-transformers model."""

import sys
from pathlib import Path

import numpy as np

from gzsl.errors import GzslError
from gzsl.io.hub import resolve_commit, split_revision

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def pin_model_revision(model: str) -> str:
    """Return `model` as 'repository@commit', or unchanged if it is a local directory.

    Pinning ensures that classes added later are embedded with the same weights.
    """
    if Path(model).is_dir():
        return model
    repository, revision = split_revision(
        model if "/" in model else f"sentence-transformers/{model}"
    )
    return f"{repository}@{resolve_commit(repository, revision, 'config.json', 'data.text_model')}"


def embed_sentences(sentences: list[str], model: str) -> np.ndarray:
    """Return unit-norm embeddings `(sentences, dim)`.

    `model` is a Hugging Face name or a local directory. Raise `GzslError` if sentence-transformers
    is not installed or the model cannot be loaded.
    """
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise GzslError(
            "without a language model, descriptions need a sentence encoder: run "
            f"`{sys.executable} -m pip install sentence-transformers`, or add the column to "
            "data.ignore"
        ) from error
    name, revision = (model, None) if Path(model).is_dir() else split_revision(model)
    try:
        encoder = SentenceTransformer(
            name, device="cpu", revision=revision, model_kwargs={"use_safetensors": True}
        )
    except (OSError, ValueError) as error:
        raise GzslError(
            f"cannot load the text encoder {model!r} (data.text_model): {error}"
        ) from error
    return np.asarray(encoder.encode(sentences, normalize_embeddings=True), dtype=np.float64)

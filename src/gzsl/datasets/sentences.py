"""Storage of one text embedding per class sentence, which explanations use."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

Sentences = dict[str, dict[str, np.ndarray]]  # class name -> sentence -> embedding (width,)


def write_sentences(path: Path, sentences: Sentences) -> None:
    """Write the embeddings as one safetensors matrix, with the sentences in its metadata."""
    embeddings = [
        embedding for by_sentence in sentences.values() for embedding in by_sentence.values()
    ]
    texts_by_class = {name: list(by_sentence) for name, by_sentence in sentences.items()}
    metadata = {"gzsl": json.dumps(texts_by_class)}
    save_file({"vectors": np.array(embeddings, np.float32)}, path, metadata)


def read_sentences(path: Path) -> Sentences:
    """Read a file that `write_sentences` wrote."""
    with safe_open(path, "np") as file:
        embeddings = iter(file.get_tensor("vectors"))
        texts_by_class = json.loads(file.metadata()["gzsl"])
    return {
        name: {text: next(embeddings) for text in texts} for name, texts in texts_by_class.items()
    }

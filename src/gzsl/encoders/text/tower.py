"""The text tower of an open_clip model."""

from collections.abc import Sequence

import torch
from open_clip.model import _build_text_tower
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from gzsl.encoders.open_clip_files import read_config, read_weights
from gzsl.encoders.open_clip_tower import build_tower
from gzsl.encoders.text.tokenizer import Tokenizer
from gzsl.io.language_files import LanguageFiles

_BATCH_SIZE = 32


class TextTower:
    """A frozen text tower with its tokenizer.

    The constructor raises `GzslError` if `files` have changed, or the model is unsupported.
    """

    def __init__(self, files: LanguageFiles) -> None:
        files.require_unchanged()
        model_config, _ = read_config(files)
        self.width = model_config["embed_dim"]
        self.tokenizer = Tokenizer(files)
        quick_gelu = model_config.get("quick_gelu", False)
        self.network = build_tower(
            lambda: _build_text_tower(self.width, model_config["text_cfg"], quick_gelu),
            read_weights(files, "text"),
            files.place,
        )

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return fp32 unit vectors `(len(texts), width)` on the CPU.

        The network runs on `device`, with autocast if `dtype` is bf16. A text longer than the
        context gets the normalized mean of its chunks' embeddings.
        """
        chunks = [
            (text_index, token_ids)
            for text_index, text in enumerate(texts)
            for token_ids in self.tokenizer.encode_chunks(text)
        ]
        network = self.network.to(device)
        embedding_sums = torch.zeros(len(texts), self.width)
        batch_starts = range(0, len(chunks), _BATCH_SIZE)
        for start in tqdm(batch_starts, desc="embedding text", unit="batch", delay=5):
            text_indices, token_ids = zip(*chunks[start : start + _BATCH_SIZE], strict=True)
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                embeddings = network(torch.tensor(token_ids, device=device))
            unit_embeddings = normalize(embeddings.float()).cpu()
            embedding_sums.index_add_(0, torch.tensor(text_indices), unit_embeddings)
        return normalize(embedding_sums)

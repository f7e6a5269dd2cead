"""A tiny open_clip model trained on colored squares, so that no test downloads a model."""

import json

import numpy as np
import open_clip
import torch
from safetensors.torch import save_file
from support import COLOURS, GROUNDS, draw_shape
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.functional import cross_entropy

VOCABULARY = ["<pad>", "<eos>", "<unknown>", "a", "photo", "of", "on", *COLOURS, *GROUNDS]
CONTEXT_LENGTH = 12
MODEL_CONFIG = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1},
    "text_cfg": {
        "context_length": CONTEXT_LENGTH,
        "vocab_size": len(VOCABULARY),
        "hf_tokenizer_name": "own",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "width": 32,
        "heads": 2,
        "layers": 1,
        "no_causal_mask": True,
        "pool_type": "last",
    },
}
CLASS_NAMES = [f"{color} on {background}" for color in COLOURS for background in GROUNDS]


def write_model(directory, model, model_config, **preprocess_config):
    config = {"model_cfg": model_config, "preprocess_cfg": preprocess_config}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")


def write_tokenizer(directory):
    """Write a word-level tokenizer for `VOCABULARY` to `directory`, and return it."""
    token_ids = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <eos>", special_tokens=[("<eos>", token_ids["<eos>"])]
    )
    tokenizer.enable_padding(length=CONTEXT_LENGTH)
    tokenizer.enable_truncation(CONTEXT_LENGTH)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    return tokenizer


def train_language_model(directory):
    """Train the model on all of `CLASS_NAMES`, write it to `directory`, and return that."""
    tokenizer = write_tokenizer(directory)
    torch.manual_seed(0)
    rng = np.random.default_rng(1)
    model = open_clip.CustomTextCLIP(**MODEL_CONFIG)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    color_pairs = [(color, ground) for color in COLOURS.values() for ground in GROUNDS.values()]
    for step in range(100):
        pixels = np.stack([draw_shape(color, background, rng) for color, background in color_pairs])
        images = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
        prefix = "a photo of a " if step % 2 else ""
        encodings = tokenizer.encode_batch([prefix + name for name in CLASS_NAMES])
        tokens = torch.tensor([encoding.ids for encoding in encodings])
        image_features = model.encode_image(images, normalize=True)
        text_features = model.encode_text(tokens, normalize=True)
        logits = 10 * image_features @ text_features.T
        optimizer.zero_grad()
        cross_entropy(logits, torch.arange(len(CLASS_NAMES))).backward()
        optimizer.step()
    model_config = MODEL_CONFIG | {"custom_text": True}
    write_model(directory, model, model_config, mean=[0.5] * 3, std=[0.5] * 3)
    return directory

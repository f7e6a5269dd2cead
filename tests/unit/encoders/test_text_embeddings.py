"""The towers of an open_clip model, and prompt selection."""

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from tiny_language import CONTEXT_LENGTH, MODEL_CONFIG, write_model
from torch.nn.functional import normalize

from gzsl.encoders.open_clip_encoder import OpenClipEncoder
from gzsl.encoders.text.prompts import NAME_ONLY_PROMPT, choose_prompts
from gzsl.encoders.text.tower import TextTower
from gzsl.io.language_files import LanguageFiles


@pytest.mark.parametrize("quick_gelu", [False, True])
@torch.no_grad()
def test_both_towers_agree_with_open_clip(tmp_path, quick_gelu):
    """The model has OpenAI's layout: the built-in tokenizer, a causal mask, and a center crop."""
    text_config = {"context_length": 16, "width": 16, "heads": 2, "layers": 1}
    config = MODEL_CONFIG | {"text_cfg": text_config, "quick_gelu": quick_gelu}
    reference = open_clip.CLIP(**config).eval()
    write_model(tmp_path, reference, config)
    encoder = OpenClipEncoder.from_pretrained(LanguageFiles.find(str(tmp_path)))

    texts = ["A photo of a Kite.", "ein Rotkehlchen", "猫"]
    expected = reference.encode_text(open_clip.tokenize(texts, 16), normalize=True)
    torch.testing.assert_close(encoder.embed_text(texts), expected)

    pixels = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    expected = reference.encode_image(open_clip.image_transform(32, is_train=False)(image)[None])
    actual = encoder(encoder.preprocess(image)[None])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_long_text_is_not_truncated(language_model):
    tower = TextTower(LanguageFiles.find(str(language_model)))
    chunks = np.array(tower.tokenizer.encode_chunks("a photo of " * 20 + "red"))
    assert chunks.shape[1] == CONTEXT_LENGTH
    assert (chunks > 1).sum() == 61  # ids 0 and 1 are the pad and end tokens
    texts = ["a " * 30 + last_word for last_word in ("red", "blue")]
    red, blue = tower(texts, torch.device("cpu"), torch.float32)
    assert red @ blue < 0.999


def test_prompt_that_classifies_best_is_chosen():
    rng = np.random.default_rng(0)
    names = [f"c{index}" for index in range(20)]
    centers = normalize(torch.tensor(rng.normal(size=(20, 16)), dtype=torch.float32))

    def embed_text(texts):
        noise = normalize(torch.tensor(rng.normal(size=(len(texts), 16)), dtype=torch.float32))
        return centers if texts == names else noise

    labels = np.arange(200) % 20
    features = centers.numpy()[labels] + rng.normal(0, 0.2, (200, 16)).astype(np.float32)
    assert choose_prompts(embed_text, names, features, labels) == [NAME_ONLY_PROMPT]

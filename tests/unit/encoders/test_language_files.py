"""Variants of a language model's files: weights, tokenizer and preprocessing."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from open_clip.constants import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from open_clip.tokenizer import SimpleTokenizer
from safetensors.torch import load_file
from support import draw_photos, get_tiny_overrides, run_stages
from tiny_language import VOCABULARY

from gzsl.encoders.open_clip_encoder import OpenClipEncoder
from gzsl.encoders.text.tokenizer import Tokenizer, spell_out_signs
from gzsl.errors import GzslError
from gzsl.io.language_files import LanguageFiles

SAFETENSORS_FILE = "open_clip_model.safetensors"
PICKLE_FILE = "open_clip_pytorch_model.bin"


@pytest.fixture
def directory(language_model, tmp_path):
    return shutil.copytree(language_model, tmp_path / "model")


def update_config(directory, section, **values):
    path = directory / "open_clip_config.json"
    config = json.loads(path.read_text())
    parent = config if section in config else config["model_cfg"]
    parent[section].update(values)
    path.write_text(json.dumps(config))
    return LanguageFiles.find(str(directory))


def embed_samples(files):
    encoder = OpenClipEncoder.from_pretrained(files)
    return encoder.embed_text(["red on sky"]), encoder(torch.ones(1, 32, 32, 3))


def run_split(directory, weights):
    overrides = get_tiny_overrides(weights) | {
        "data.path": "photos",
        "language.model": str(directory),
    }
    return run_stages(directory.parent, overrides, ["survey", "split"])


@pytest.mark.parametrize("is_training_checkpoint", [False, True])
def test_pickled_weights_load_locally_and_from_the_hub(
    directory, is_training_checkpoint, monkeypatch
):
    expected = embed_samples(LanguageFiles.find(str(directory)))
    state = load_file(directory / SAFETENSORS_FILE)
    if is_training_checkpoint:
        state = {"epoch": 3, "state_dict": {f"module.{key}": state[key] for key in state}}
    torch.save(state, directory / PICKLE_FILE)
    (directory / SAFETENSORS_FILE).unlink()

    def download_file(repository, name, revision):
        if not (directory / name).exists():
            raise EntryNotFoundError(name)
        return directory / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    local_files = LanguageFiles.find(str(directory))
    for files in (local_files, LanguageFiles.find("owner/model")):
        torch.testing.assert_close(embed_samples(files), expected)
    torch.save({}, directory / PICKLE_FILE)
    with pytest.raises(GzslError, match="no longer holds"):
        local_files.require_unchanged()


def test_code_in_a_pickle_is_not_run(directory):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(directory / "marker"), "w")

    torch.save({"visual.proj": CreatesFile()}, directory / PICKLE_FILE)
    (directory / SAFETENSORS_FILE).unlink()
    with pytest.raises(GzslError, match=rf"{PICKLE_FILE}.*weights_only=True"):
        embed_samples(LanguageFiles.find(str(directory)))
    assert not (directory / "marker").exists()


def test_preprocessing_follows_open_clips_conventions(directory):
    nulls = dict.fromkeys(["mean", "std", "interpolation", "resize_mode"])
    spec = OpenClipEncoder.from_pretrained(update_config(directory, "preprocess_cfg", **nulls)).spec
    assert (spec.mean, spec.std) == (list(OPENAI_DATASET_MEAN), list(OPENAI_DATASET_STD))
    assert (spec.interpolation, spec.least_kept) == ("bicubic", 0)
    update_config(directory, "vision_cfg", image_size=[32, 32])
    files = update_config(directory, "preprocess_cfg", mean=0.4, std=[0.2], interpolation="random")
    spec = OpenClipEncoder.from_pretrained(files).spec
    assert (spec.mean, spec.std) == ([0.4] * 3, [0.2] * 3)
    assert (spec.interpolation, spec.size) == ("bicubic", 32)


def test_clips_mode_and_strip_sep_token(directory):
    tokens = {"pad": "<pad>", "eos": "<eos>", "sep": "<eos>", "bos": "a", "cls": "of"}
    config = {f"{role}_token": token for role, token in tokens.items()}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    clips_tokenizer = Tokenizer(update_config(directory, "text_cfg", tokenizer_mode="clips"))
    expected = ["a", "red", "<eos>", *["<pad>"] * 8, "of"]
    assert clips_tokenizer.encode_chunks("red") == [list(map(VOCABULARY.index, expected))]
    assert np.shape(clips_tokenizer.encode_chunks("red " * 9)) == (1, 12)
    assert np.shape(clips_tokenizer.encode_chunks("red " * 10)) == (2, 12)
    options = {"tokenizer_mode": None, "tokenizer_kwargs": {"strip_sep_token": True}}
    stripping_tokenizer = Tokenizer(update_config(directory, "text_cfg", **options))
    assert stripping_tokenizer.encode_chunks("red") == [[VOCABULARY.index("red")] + [0] * 11]


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("text_cfg", {"hf_model_name": "some/bert"}, "hf_model_name='some/bert'"),
        ("text_cfg", {"tokenizer_type": "tiktoken"}, "tokenizer_type='tiktoken'"),
        ("text_cfg", {"tokenizer_mode": "other"}, "tokenizer_mode='other'"),
        ("text_cfg", {"tokenizer_mode": "clips"}, "has no 'bos_token'"),
        ("text_cfg", {"tokenizer_kwargs": {"clean": "other"}}, "tokenizer_kwargs="),
        ("text_cfg", {"hf_tokenizer_name": None}, "exceeds text_cfg.vocab_size"),
        ("text_cfg", {"pool_type": "eos", "eos_id": 5}, "does not emit text_cfg.eos_id=5"),
        ("text_cfg", {"pool_type": "eos"}, "cannot build"),
        ("text_cfg", {"layers": 2}, "weights lack"),
        ("vision_cfg", {"image_size": [32, 64]}, "not a square"),
        ("preprocess_cfg", {"std": [1, 0, 1]}, r"preprocess_cfg\.std\.1=0"),
        ("preprocess_cfg", {"resize_mode": "longest"}, "resize_mode='longest'"),
    ],
)
def test_split_rejects_an_unusable_model(directory, weights, section, values, message):
    draw_photos(directory.with_name("photos"), 4)
    update_config(directory, section, **values)
    with pytest.raises(GzslError, match=rf"(?s){message}.*set language\.model"):
        run_split(directory, weights)
    assert not (directory.parent / "data/split").exists()


@pytest.mark.parametrize("name", [SAFETENSORS_FILE, "tokenizer.json", "tokenizer_config.json"])
def test_split_names_a_damaged_file(directory, weights, name):
    draw_photos(directory.with_name("photos"), 4)
    (directory / name).write_text("damaged")
    with pytest.raises(GzslError, match=name):
        run_split(directory, weights)


def test_split_names_classes_with_the_same_tokens(directory, weights):
    photos = draw_photos(directory.with_name("photos"), 4)
    for name in ("red!", "red?"):
        (photos / name).mkdir()
    summary = json.loads((run_split(directory, weights) / "data/split/summary.json").read_text())
    assert any("reads 'red!', 'red?' as the same tokens" in note for note in summary["notes"])


def test_signs_give_distinct_tokens_and_ordinary_text_matches_open_clip(directory):
    options = {"hf_tokenizer_name": None, "vocab_size": 49408, "context_length": 77}
    tokenizer = Tokenizer(update_config(directory, "text_cfg", **options))
    names = "A,A+,A-,A++,A*,AB-,AB,C,C#,C++,1.5 mm,15 mm,1/5 mm,1:5 mm,.15 mm,5,-5,<5,>5,5%,1-2,12"
    prompts = [f"a photo of a {name}." for name in names.split(",")]
    assert len({tuple(tokenizer.encode(prompt)) for prompt in prompts}) == len(prompts)
    reference = SimpleTokenizer(clean="canonicalize")
    for text in (
        "a photo of a Brewer's Blackbird, a type of bird.",
        "St. Bernard (long-haired) - black & white",
        "Boeing 737-800, F-16, F/A-18, T-shirt/top",
        "Sand- und Kiesgrube: 1,000 m!",
    ):
        assert tokenizer.encode_chunks(text) == reference(text).tolist()


@given(st.from_regex(r"[A-Za-z]{3,6}([-'/ ][a-z]{1,6}|[,.:] [a-z]{1,6})*[.!?]?", fullmatch=True))
def test_punctuation_of_words_is_not_spelled_out(text):
    assert spell_out_signs(text) == text

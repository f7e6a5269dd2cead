"""An open_clip model's tokenizer, without truncation and without `transformers`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tokenizers
from open_clip.tokenizer import SimpleTokenizer, basic_clean, get_clean_fn

from gzsl.encoders.open_clip_files import read_config
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.files import read_json
from gzsl.io.language_files import CONFIG, REMEDY, TOKENIZER, TOKENIZER_CONFIG, LanguageFiles

_CLEAN_MODES = ("canonicalize", "lower", "whitespace", "whitespace_underscore")
# Punctuation that carries meaning. No pattern matches the punctuation of ordinary sentences.
_WORDS_BY_SIGN_PATTERN = {
    r"(?<![\w.-])(\d{1,2})-(?=\d{1,2}(?![\d-]))": r"\1 to ",  # 1-2, but not 737-800
    r"(?<=\d)\.(?=\d)|(?<=\d),(?=\d)(?!\d{3}\b)|(?<!\S)\.(?=\d)": " point ",
    r"(?<=\d)/(?=\d)": " over ",
    r"(?<=\d):(?=\d)": " to ",
    r"(?<=[A-Z\d])-(?![\w-])|(?<=\b\w)-(?![\w-])|(?<=\b\w\w)-(?![\w-])": " minus ",
    r"(?<![^\s(])-(?=\d)|(?<=\()-(?=\))": " minus ",
    r"\+": " plus ",
    r"(?<=\b[A-Za-z])#": " sharp ",
    r"(?<=\b\w)\*": " star ",
    r"%": " percent ",
    r"<(?==? ?\d)": " less than ",
    r">(?==? ?\d)": " more than ",
}


def spell_out_signs(text: str) -> str:
    """Replace meaningful punctuation with words: 'grade A+' becomes 'grade A plus'."""
    for pattern, words in _WORDS_BY_SIGN_PATTERN.items():
        text = re.sub(pattern, words, text)
    return " ".join(text.split())


class Tokenizer:
    """A tokenizer that matches open_clip's, but spells out signs that `canonicalize` would delete.

    The constructor raises `GzslError` if the tokenizer in `files` is damaged or unsupported.
    """

    def __init__(self, files: LanguageFiles) -> None:
        model_config, _ = read_config(files)
        config = model_config["text_cfg"]
        options = config.get("tokenizer_kwargs") or {}
        _validate_options(files, config, options)
        self.files = files
        self.context_length: int = config.get("context_length", 77)
        self._vocab_size: int = config.get("vocab_size", 49408)
        self._pooling_token_id = config.get("eos_id") if config.get("pool_type") == "eos" else None
        self._prefix_ids: list[int] = []
        self._suffix_ids: list[int] = []
        self._post_padding_ids: list[int] = []
        self._stripped_id: int | None = None
        if config.get("hf_tokenizer_name"):
            self._clean_mode = options.get("clean", "whitespace")
            self._load_tokenizer_file(config, options)
        else:
            self._clean_mode = options.get("clean", "lower")
            bpe_tokenizer = SimpleTokenizer(clean=self._clean_mode)
            self._encode_text = bpe_tokenizer.encode
            self._prefix_ids = [bpe_tokenizer.sot_token_id]
            self._suffix_ids = [bpe_tokenizer.eot_token_id]
            self._pad_id = 0

    def _load_tokenizer_file(self, config: dict[str, Any], options: dict[str, Any]) -> None:
        path = self.files.get(TOKENIZER)
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises plain `Exception`
            raise GzslError(f"{path} is damaged ({error}): download it again") from error
        backend.no_truncation()
        backend.no_padding()
        clean_text = get_clean_fn(self._clean_mode)
        is_clips_mode = config.get("tokenizer_mode") == "clips"
        self._encode_text = lambda text: (
            backend.encode(clean_text(text), add_special_tokens=not is_clips_mode).ids
        )
        self._pad_id = self._read_token_id(backend, "pad_token")
        if is_clips_mode:
            self._prefix_ids = [self._read_token_id(backend, "bos_token")]
            self._suffix_ids = [self._read_token_id(backend, "eos_token")]
            self._post_padding_ids = [self._read_token_id(backend, "cls_token")]
        elif options.get("strip_sep_token"):
            self._stripped_id = self._read_token_id(backend, "sep_token")

    def _read_token_id(self, backend: tokenizers.Tokenizer, key: str) -> int:
        path = self.files.get(TOKENIZER_CONFIG)
        try:
            token = read_json(path)[key]
            token_id = backend.token_to_id(token["content"] if isinstance(token, dict) else token)
        except ValueError, KeyError, TypeError:
            token_id = None
        if token_id is None:
            raise GzslError(
                f"{path} has no {key!r} that is a token of {TOKENIZER}: add it, or {REMEDY}"
            )
        return int(token_id)

    def encode(self, text: str) -> list[int]:
        """Return all token ids of `text`, with its start and end tokens and without padding.

        Raise `GzslError` if the ids are inconsistent with the model's `text_cfg`.
        """
        if self._clean_mode == "canonicalize":
            text = spell_out_signs(basic_clean(text).replace("_", " "))
        ids = [*self._prefix_ids, *self._encode_text(text), *self._suffix_ids]
        if self._pooling_token_id is not None and self._pooling_token_id not in ids:
            raise GzslError(
                f"{self.files.get(CONFIG)}: the tokenizer does not emit text_cfg.eos_id="
                f"{self._pooling_token_id}: correct it, or {REMEDY}"
            )
        max_id = max(self._pad_id, *ids, *self._post_padding_ids, 0)
        if max_id >= self._vocab_size:
            raise GzslError(
                f"{self.files.get(CONFIG)}: token id {max_id} exceeds text_cfg.vocab_size="
                f"{self._vocab_size}: use the model's own tokenizer, or {REMEDY}"
            )
        return [self._pad_id if token == self._stripped_id else token for token in ids]

    def encode_chunks(self, text: str) -> list[list[int]]:
        """Return rows of `context_length` ids. Longer text is bisected between words to fit."""
        ids = self.encode(text)
        pad_count = self.context_length - len(ids) - len(self._post_padding_ids)
        if pad_count >= 0 or len(text) <= 1:
            row = ids + [self._pad_id] * pad_count + self._post_padding_ids
            return [row[-self.context_length :]]
        words = text.split()
        separator = " " if len(words) > 1 else ""
        parts = words if separator else list(text)
        middle = len(parts) // 2
        halves = separator.join(parts[:middle]), separator.join(parts[middle:])
        return [row for half in halves for row in self.encode_chunks(half)]

    def describe_collisions(self, words_by_class: Mapping[str, str]) -> list[str]:
        """Return a note for each group of classes whose different words get the same tokens."""
        classes_by_tokens = defaultdict(list)
        for name, words in words_by_class.items():
            classes_by_tokens[tuple(self.encode(words))].append(name)
        return [
            f"The language model reads {format_truncated_list(names, 50)} as the same tokens, "
            "so their names do not tell them apart: reword them in a column 'name' of the class "
            "table."
            for names in classes_by_tokens.values()
            if len({words_by_class[name].casefold() for name in names}) > 1
        ]


def _validate_options(files: LanguageFiles, config: dict[str, Any], options: Any) -> None:
    """Raise `GzslError` for a setting under which open_clip would give other tokens."""
    allowed_keys = {"clean", "strip_sep_token"} if config.get("hf_tokenizer_name") else {"clean"}
    is_supported = {
        "tokenizer_type": not config.get("tokenizer_type"),
        "tokenizer_mode": config.get("tokenizer_mode") in (None, "", "clips"),
        "tokenizer_kwargs": isinstance(options, dict)
        and options.keys() <= allowed_keys
        and options.get("clean", "lower") in _CLEAN_MODES,
    }
    for key, supported in is_supported.items():
        if not supported:
            raise GzslError(
                f"{files.get(CONFIG)}: text_cfg.{key}={config[key]!r} is not supported: {REMEDY}"
            )

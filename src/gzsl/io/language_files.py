"""The files of a language model, in a local directory or at a Hugging Face commit."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gzsl.errors import GzslError
from gzsl.io.files import hash_file
from gzsl.io.hub import MissingHubFile, download_file, resolve_commit, split_revision

CONFIG = "open_clip_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
REMEDY = "set language.model to another model"
_HUB_WEIGHT_NAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_LOCAL_WEIGHT_NAMES = (  # in open_clip's order of preference
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
    "open_clip_pytorch_model.pth",
    "model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.pth",
    "model.pth",
)


@dataclass(frozen=True)
class LanguageFiles:
    """The location and version of a language model. The field names are stored in models.

    Attributes:
        place: A hub repository, or the absolute path of a directory.
        revision: The repository's commit, or the result of `hash_model_directory`.
    """

    place: str
    revision: str | None

    @classmethod
    def find(cls, name: str, workspace: Path = Path()) -> LanguageFiles:
        """Resolve `name`: a directory relative to `workspace`, or 'owner/name[@revision]'."""
        if (directory := workspace / Path(name).expanduser()).is_dir():
            return cls(str(directory.resolve()), hash_model_directory(directory))
        repository, revision = split_revision(name.removeprefix("hf-hub:"))
        return cls(repository, resolve_commit(repository, revision, CONFIG, "language.model"))

    def get(self, filename: str) -> Path:
        """Return the local path of `filename`. Raise `GzslError` if it is unavailable."""
        if Path(self.place).is_absolute():
            if not (path := Path(self.place, filename)).is_file():
                raise GzslError(
                    f"the language model needs {path}, which does not exist: add it, or {REMEDY}"
                )
            return path
        return download_file(self.place, self.revision, filename, "language.model")

    def get_weights(self) -> Path:
        """Return the checkpoint file, preferring safetensors to a PyTorch pickle."""
        if Path(self.place).is_absolute():
            return self.get(_find_weights_name(Path(self.place)))
        preferred, alternative = _HUB_WEIGHT_NAMES
        try:
            return self.get(preferred)
        except MissingHubFile:
            with suppress(MissingHubFile):
                return self.get(alternative)
            raise

    def require_unchanged(self) -> None:
        """Raise `GzslError` if the files of a local model differ from those that were hashed.

        Text embeddings from other weights would be incompatible with the image features.
        """
        directory = Path(self.place)
        if directory.is_absolute() and hash_model_directory(directory) != self.revision:
            raise GzslError(
                f"{directory} no longer holds the language model used in training: restore "
                "its files, or train again"
            )


def _find_weights_name(directory: Path) -> str:
    existing = (name for name in _LOCAL_WEIGHT_NAMES if (directory / name).is_file())
    return next(existing, _LOCAL_WEIGHT_NAMES[0])


def hash_model_directory(directory: Path) -> str:
    """Return a 40-digit hash of the configuration, weights and tokenizer in `directory`."""
    names = CONFIG, _find_weights_name(directory), TOKENIZER, TOKENIZER_CONFIG
    paths = [directory / name for name in names]
    hashes = [hash_file(path) for path in paths if path.is_file()]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:40]

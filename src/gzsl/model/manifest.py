"""The manifest `model.json` of a model directory: its format version, contents and checksums."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from gzsl.ensemble.heads import HeadConfig
from gzsl.ensemble.weights import EnsembleWeights
from gzsl.errors import GzslError, format_truncated_list
from gzsl.inference.verified_files import RESTORE_HINT, VerifiedFiles
from gzsl.io.atomic import recover_directory
from gzsl.io.files import read_json, write_json
from gzsl.model.migrations import migrate_manifest_from_format_1

FORMAT_VERSION = 3
MANIFEST_FILE = "model.json"
_EncoderName = Annotated[str, Field(pattern=r"^\w+$")]


class Manifest(BaseModel):
    """The content of `model.json`. The field names are stored keys."""

    format_version: int = FORMAT_VERSION
    encoders: list[_EncoderName]  # the keys of `experts`, or empty for precomputed features
    experts: dict[_EncoderName, HeadConfig]  # in the order of the feature columns
    joint: EnsembleWeights | None = None
    edits: list[dict[str, Any]] = []
    sha256: dict[str, str] = {}  # by file name

    def get_files(self, directory: Path, names: Iterable[str]) -> VerifiedFiles:
        """Return the files `names` in `directory`. An unlisted file fails verification."""
        return VerifiedFiles(directory, {name: self.sha256.get(name, "") for name in names})


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` with the checksum of each file in `directory`, which must be complete."""
    files = VerifiedFiles.from_directory(directory, (path.name for path in directory.iterdir()))
    write_json(directory / MANIFEST_FILE, manifest.model_dump() | {"sha256": files.hashes})


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of `directory`, and verify every file that it lists.

    Raise `GzslError` if it or a listed file is missing or damaged, or its format is too new.
    """
    with suppress(OSError):  # loading a model must not require write permission
        recover_directory(directory)
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise GzslError(
            f"{directory} is not a model directory, since it has no {MANIFEST_FILE}: "
            "give a directory such as models/gzsl"
        )
    try:
        content = read_json(path)
        version = int(content["format_version"])
        if version == 1:
            content = migrate_manifest_from_format_1(content)
        if version <= FORMAT_VERSION:
            manifest = Manifest.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise GzslError(f"{path} is damaged: {RESTORE_HINT}") from error
    if version > FORMAT_VERSION:
        raise GzslError(
            f"{directory} has format {version}, and this gzsl reads formats up to "
            f"{FORMAT_VERSION}: upgrade gzsl"
        )
    manifest.get_files(directory, manifest.sha256).verify()
    return manifest


def require_model_directory(directory: Path) -> None:
    """Raise `GzslError` if `directory`, which is to be replaced, has files outside its manifest.

    The listed files may be damaged.
    """
    try:
        content = read_json(directory / MANIFEST_FILE)
        has_version = bool(int(content["format_version"]))
        model_files = {MANIFEST_FILE, *content["sha256"]} if has_version else set()
    except OSError, ValueError, KeyError, TypeError:
        model_files = set()
    replaceable = model_files | {".DS_Store"}
    unlisted_paths = sorted(path for path in directory.iterdir() if path.name not in replaceable)
    if unlisted_paths:
        raise GzslError(
            f"{format_truncated_list(unlisted_paths)} are no part of a model and would be lost: "
            "move them"
        )

"""Files that are checked against their SHA-256 checksums whenever they are read."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gzsl.errors import GzslError
from gzsl.io.files import hash_file

RESTORE_HINT = "restore it with `dvc checkout` or `dvc pull`, or copy the model directory again"


@dataclass(frozen=True)
class VerifiedFiles:
    """Files in one directory, with their expected checksums."""

    directory: Path
    hashes: dict[str, str]  # SHA-256 by file name
    # Set after unpickling: it owns `directory`, which is deleted along with this object.
    temp_directory: TemporaryDirectory[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the contents of the files, since a pickle may be loaded on another machine."""
        contents = {path.name: path.read_bytes() for path in self.verify()}
        return _restore_files, (contents, self.hashes)

    @classmethod
    def from_directory(cls, directory: Path, names: Iterable[str]) -> VerifiedFiles:
        """Record the current checksums of the files `names` in `directory`."""
        return cls(directory, {name: hash_file(directory / name) for name in sorted(names)})

    def verify(self) -> list[Path]:
        """Return the file paths. Raise `GzslError` if a file is missing or its checksum differs."""
        paths = [self.directory / Path(name).name for name in self.hashes]
        for path, expected in zip(paths, self.hashes.values(), strict=True):
            if not path.is_file() or _get_checksum(path) != expected:
                raise GzslError(f"{path} is missing, changed or damaged: {RESTORE_HINT}")
        return paths


def _get_checksum(path: Path) -> str:
    """Return the SHA-256 of `path`, which is recomputed only if the file's status has changed.

    A file is verified when its model is loaded, and again when it is read.
    """
    status = path.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_file_version(path, version)


@lru_cache(64)
def _hash_file_version(path: Path, version: tuple[int, ...]) -> str:
    """Hash `path`. `version` serves only as part of the cache key."""
    return hash_file(path)


def _restore_files(contents: dict[str, bytes], hashes: dict[str, str]) -> VerifiedFiles:
    """Write the pickled `contents`, by file name, to a temporary directory."""
    temp_directory = TemporaryDirectory(prefix="gzsl-", ignore_cleanup_errors=True)
    directory = Path(temp_directory.name)
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return VerifiedFiles(directory, hashes, temp_directory)

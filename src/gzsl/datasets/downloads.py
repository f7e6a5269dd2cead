"""Lookup of a publisher's files in a download directory, and download of the missing ones."""

import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pooch

from gzsl.errors import GzslError
from gzsl.io.files import atomic_directory
from gzsl.log import logger

_MAX_SEARCH_DEPTH = 4
_ARCHIVE_SUFFIXES = (".zip", ".tgz", ".tar.gz")


@dataclass(frozen=True)
class Download:
    """A published file or archive, with its MD5 checksum if one is known."""

    url: str
    md5: str | None = None

    def fetch_path(self, directory: Path, path_suffix: str) -> Path:
        """Return the path below `directory` that ends in `path_suffix`.

        If there is none, download `url` into `directory` first, and unpack it if it is an archive.
        Raise `GzslError` if the download or its checksum fails, if the archive is damaged or
        unsafe, or if it does not contain `path_suffix`.
        """
        if path := find_path(directory, path_suffix):
            return path
        file_name = self.url.rpartition("/")[2]
        checksum = self.md5 and f"md5:{self.md5}"
        try:
            file = Path(pooch.retrieve(self.url, checksum, file_name, directory, progressbar=True))
        except (OSError, ValueError) as error:
            raise GzslError(
                f"cannot download {self.url}: {error}\n"
                f"Download it manually and put it in {directory}"
            ) from error
        if file_name.endswith(_ARCHIVE_SUFFIXES):
            _unpack_archive(file, directory / f"{file_name}.unpacked")
        if path := find_path(directory, path_suffix):
            return path
        raise GzslError(f"{file} does not contain {path_suffix}: delete it and retry")


def find_path(directory: Path, path_suffix: str) -> Path | None:
    """Return the shallowest path below `directory` that ends in `path_suffix`, or None.

    Hidden directories are skipped, because incomplete extractions are in those.
    """
    for depth in range(_MAX_SEARCH_DEPTH + 1):
        if matches := sorted(directory.glob("[!.]*/" * depth + path_suffix)):
            return matches[0]
    return None


def _unpack_archive(archive: Path, output_directory: Path) -> None:
    """Unpack `archive` atomically, writing nothing outside `output_directory`.

    `shutil` skips zip members whose paths leave the directory. The tar data filter rejects such
    members, links that point outside it, and special files.
    """
    logger.info(f"unpacking {archive.name}")
    try:
        with atomic_directory(output_directory) as temp_directory:
            if archive.suffix == ".zip":
                shutil.unpack_archive(archive, temp_directory)
            else:
                shutil.unpack_archive(archive, temp_directory, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, shutil.ReadError, EOFError) as error:
        raise GzslError(f"{archive} is damaged or unsafe ({error}): delete it and retry") from error

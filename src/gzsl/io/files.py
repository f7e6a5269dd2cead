"""Atomic writers, readers and hashes for text, JSON and CSV files, and directory utilities."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gzsl.errors import GzslError
from gzsl.io.atomic import atomic_write, recover_directory

UNSET = "data/unset"  # the placeholder file that stands for "no file" in params.yaml


@contextmanager
def atomic_directory(target: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty temporary directory that replaces `target` if the block succeeds.

    Without `overwrite`, raise `GzslError` if `target` has entries when the block ends.
    """
    with atomic_write(target, overwrite) as temp_path:
        temp_path.mkdir()
        yield temp_path


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8 with LF line endings. Parent directories are created."""
    with atomic_write(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    """Write `value` atomically as JSON. Raise `ValueError` if it contains NaN or infinity."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the parsed content of the UTF-8 JSON file `path`."""
    return json.loads(path.read_text(encoding="utf-8"))


def write_curve(path: Path, rows: Sequence[Mapping[str, float]], header: Sequence[str]) -> None:
    """Write the columns `header` of `rows` as CSV, with 6 significant digits and 0 if missing.

    DVC cannot plot a file without rows, so an empty curve is written as one row of zeros.
    """
    formatted_rows = [[f"{row.get(name, 0):.6g}" for name in header] for row in rows or [{}]]
    write_text(path, "".join(",".join(cells) + "\n" for cells in [header, *formatted_rows]))


def read_curve(path: Path) -> dict[str, list[float]]:
    """Return the columns, by name, of a file written by `write_curve`."""
    header, *rows = (line.split(",") for line in path.read_text(encoding="utf-8").splitlines())
    return {name: [float(row[index]) for row in rows] for index, name in enumerate(header)}


def hash_json(*values: object) -> str:
    """Return the hexadecimal SHA-256 of `values`, serialized as a JSON array."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_empty_directory(directory: Path) -> None:
    """Raise `GzslError` unless `directory` is absent or empty, after undoing interrupted writes."""
    recover_directory(directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise GzslError(f"{directory} exists and is not an empty folder: choose another path")


def get_project_template_directory() -> Path:
    """Return the directory of dvc.yaml and stages/: `_project` in a wheel, or a checkout's root."""
    package_directory = Path(__file__).parents[1]
    bundled_directory = package_directory / "_project"
    return bundled_directory if bundled_directory.is_dir() else package_directory.parents[1]


def list_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, and the sorted files at any depth for a directory.

    Hidden entries and `__pycache__` are skipped.
    """
    if path.is_file():
        return [path]
    entries = sorted(path.glob("[!.]*"))
    return [file for entry in entries if entry.name != "__pycache__" for file in list_files(entry)]

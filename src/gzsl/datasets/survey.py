"""Inputs that DVC cannot track: empty class directories, symlinked files and a local model."""

import hashlib
import os
from pathlib import Path
from typing import Any

from gzsl.datasets.readers.layout import find_class_directories, is_tool_directory
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.discovery import walk_files
from gzsl.io.files import read_json
from gzsl.io.language_files import hash_model_directory


def survey_dataset(
    dataset_path: Path,
    pool_path: Path | None,
    language_model: str,
    workspace: Path,
    survey_file: Path,
) -> dict[str, Any]:
    """Return a JSON object that changes whenever one of the untracked inputs does.

    Args:
        dataset_path: The value of data.path.
        pool_path: The value of data.unlabelled.
        language_model: The value of language.model. It is hashed if it names a local directory.
        workspace: The base of relative paths. It is the project directory even in a DVC
            experiment, whose temporary copy has no empty directories.
        survey_file: The result of the previous survey. It need not exist.

    Raises:
        GzslError: An empty class directory of the previous survey is missing from a dataset
            inside `workspace`.
    """
    root = workspace / dataset_path
    model_directory = workspace / Path(language_model).expanduser()
    class_directories = find_class_directories(root) if root.is_dir() else []
    visible = [directory for directory in class_directories if not directory.is_hidden]
    class_names = {directory.name for directory in visible}
    non_empty_names = {directory.name for directory in visible if not directory.is_empty()}

    # Neither Git nor DVC restores an empty directory, so a checkout can lose a class silently.
    previous = read_json(survey_file) if survey_file.is_file() else {}
    is_same_dataset = previous.get("dataset") == str(dataset_path)
    if is_same_dataset and root.resolve().is_relative_to(workspace):
        missing = [name for name in previous.get("empty_folders", []) if name not in class_names]
        if missing:
            raise GzslError(
                f"the empty class folders {format_truncated_list(missing, 50)} are missing from "
                f"{dataset_path}. Git and `dvc pull` do not restore empty directories: create them "
                "again, each with a .gitkeep file. If you removed them deliberately, delete "
                f"{survey_file}"
            )
    model_hash = hash_model_directory(model_directory) if model_directory.is_dir() else None
    return {
        "dataset": str(dataset_path),
        "empty_folders": sorted(class_names - non_empty_names),
        "linked_files": _hash_symlinked_files(root),
        "linked_unlabelled": pool_path and _hash_symlinked_files(workspace / pool_path),
        "language_folder": model_hash,
    }


def _hash_symlinked_files(root: Path) -> str | None:
    """Hash the paths, sizes and modification times of the files behind directory symlinks.

    Return None if `root` contains no symlink to a directory.
    """
    symlinks: list[Path] = []
    for parent, directory_names, _ in os.walk(root):
        directory_names[:] = sorted(name for name in directory_names if not is_tool_directory(name))
        subdirectories = (Path(parent, name) for name in directory_names)
        symlinks.extend(path for path in subdirectories if path.is_symlink())
    if not symlinks:
        return None
    digest = hashlib.sha256()
    for symlink in symlinks:
        for file in walk_files(symlink, (symlink.parent.resolve(),)):
            status = file.stat() if file.exists() else file.lstat()
            entry = (file.relative_to(root).as_posix(), status.st_size, status.st_mtime_ns)
            digest.update(repr(entry).encode())
    return digest.hexdigest()

"""Create a pipeline project in a new directory."""

import json
import re
import shutil
import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gzsl.errors import GzslError
from gzsl.io.files import UNSET, get_project_template_directory, require_empty_directory, write_text
from gzsl.log import logger

# pyproject.toml puts the same files into the wheel.
_TEMPLATE_FILES = (
    "dvc.yaml",
    ".dvcignore",
    ".gitattributes",
    ".gitignore",
    ".dvc/config",
    ".dvc/.gitignore",
    UNSET,
)
_IGNORE_GENERATED_FILES = shutil.ignore_patterns("__pycache__", "_project")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="your dataset directory; default: the built-in letters",
    )


def run_command(args: Namespace) -> None:
    create(args.directory, args.data)
    logger.info(f"done: run `dvc repro` in {args.directory}")


def create(project_directory: Path, dataset_directory: Path | None) -> None:
    """Copy the pipeline and the library to `project_directory`, and commit them to a new git repo.

    `dataset_directory` becomes `data.path`; None selects the built-in dataset. Raise `GzslError`
    if `project_directory` is not empty, `dataset_directory` is missing, or git fails. After a
    failure, the files written so far are removed.
    """
    require_empty_directory(project_directory)
    if dataset_directory is not None and not dataset_directory.is_dir():
        raise GzslError(f"--data {dataset_directory} is not a directory: pass the dataset's root")
    if shutil.which("git") is None:
        raise GzslError("git was not found on PATH: install it, since DVC requires it")
    project_directory.mkdir(parents=True, exist_ok=True)
    try:
        _copy_template(project_directory)
        _write_params(project_directory, dataset_directory)
        _init_repository(project_directory)
    except BaseException:
        for entry in project_directory.iterdir():  # it was empty, so no entry is the user's
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        raise


def _copy_template(project_directory: Path) -> None:
    template_directory = get_project_template_directory()
    package_directory = Path(__file__).parents[1]
    for name in _TEMPLATE_FILES:
        content = (template_directory / name).read_text(encoding="utf-8")
        write_text(project_directory / name, content)
    shutil.copytree(
        template_directory / "stages", project_directory / "stages", ignore=_IGNORE_GENERATED_FILES
    )
    shutil.copytree(
        package_directory, project_directory / "src" / "gzsl", ignore=_IGNORE_GENERATED_FILES
    )


def _write_params(project_directory: Path, dataset_directory: Path | None) -> None:
    """Write the defaults as params.yaml. They are edited as text, to preserve their comments."""
    from gzsl.config.defaults import DEFAULTS_PATH

    params_text = DEFAULTS_PATH.read_text(encoding="utf-8")
    if dataset_directory is not None:
        quoted_path = json.dumps(dataset_directory.resolve().as_posix(), ensure_ascii=False)
        path_line = f"  path: {quoted_path}  # dataset folder"
        params_text = re.sub(r"(?m)^  path: .*$", lambda _: path_line, params_text)
    write_text(project_directory / "params.yaml", params_text)


def _init_repository(directory: Path) -> None:
    """Create a git repository with a commit and an author, which `dvc exp run` requires."""
    _run_git(directory, "init")
    for key, default_value in (("user.name", "gzsl"), ("user.email", "gzsl@localhost")):
        if not _run_git(directory, "config", "--default", "", "--get", key):
            _run_git(directory, "config", key, default_value)
    _run_git(directory, "add", "--all")
    _run_git(directory, "commit", "--message", "Start a gzsl project")


def _run_git(directory: Path, *arguments: str) -> str:
    """Run git in `directory`, and return its standard output. Raise `GzslError` on failure."""
    result = subprocess.run(
        ["git", *arguments], cwd=directory, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise GzslError(f"git {arguments[0]} failed in {directory}: {result.stderr.strip()}")
    return result.stdout.strip()

"""Atomic replacement of a file or directory, safe against interrupts and concurrent writers.

Each writer has a temporary directory `.partial-<key>-<random>`, and locks it while it is alive.
`<key>` identifies the target. The lock file `.partial-<key>.lock` serializes, for one target, the
creation, commit and removal of those directories.
"""

import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.directory_swap import TEMP_PREFIX, DirectorySwap
from gzsl.log import logger

_TEMP_NAME = re.compile(rf"({re.escape(TEMP_PREFIX)}[0-9a-f]{{8}})(-\w+|\.lock)")


@contextmanager
def atomic_write(target: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a path to create as a file or directory. It replaces `target` if the block succeeds.

    New files get the default permissions, and a replaced file keeps its own. Without `overwrite`,
    raise `GzslError` if `target` is a directory that has entries when the block ends.
    """
    recover_directory(target)
    # A symlink to a file is replaced and not followed, since it may point into DVC's cache.
    target = target.resolve() if target.is_dir() else target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    # A mount point cannot be renamed, and renaming the working directory would move the shell's.
    in_place = target.is_dir() and (target == Path.cwd() or os.path.ismount(target))
    prefix = _get_prefix(target, in_place)
    with _lock_target(prefix):
        _remove_stale_temp_directories(prefix, target)
        temp_directory = Path(tempfile.mkdtemp(prefix=f"{prefix.name}-", dir=prefix.parent))
        writer_lock = _get_writer_lock(temp_directory)
        writer_lock.acquire()
    swap = DirectorySwap(temp_directory, target)
    try:
        swap.temp_path.parent.mkdir()
        yield swap.temp_path
        _set_permissions(swap.temp_path, target)
        with _lock_target(prefix):
            if not overwrite:
                _require_no_entries(target)
            _replace_target(swap)
    finally:
        writer_lock.release()
        with _lock_target(prefix):
            _remove_stale_temp_directories(prefix, target)


def recover_directory(target: Path) -> None:
    """Roll back any replacement of `target` whose process was killed, and delete its files."""
    target = target.resolve()
    for in_place in (False, True):
        prefix = _get_prefix(target, in_place)
        if any(prefix.parent.glob(f"{prefix.name}*")):
            with _lock_target(prefix):
                _remove_stale_temp_directories(prefix, target)


def remove_stale_temp_files(directory: Path) -> None:
    """Delete the temporary files that terminated writers left in `directory`, for any target."""
    matches = (_TEMP_NAME.fullmatch(path.name) for path in directory.iterdir())
    for prefix in {directory / match[1] for match in matches if match}:
        with suppress(PermissionError), _lock_target(prefix):  # the lock may be another user's
            _remove_stale_temp_directories(prefix, target=None)


def _get_prefix(target: Path, in_place: bool) -> Path:
    """Return the path prefix of the temporary directories for `target`: inside it or beside it."""
    directory, name = (target, ".") if in_place else (target.parent, target.name)
    return directory / f"{TEMP_PREFIX}{zlib.crc32(os.fsencode(name)):08x}"


@contextmanager
def _lock_target(prefix: Path) -> Iterator[None]:
    path = Path(f"{prefix}.lock")
    with FileLock(path):
        try:
            yield
        finally:
            # filelock retries if it has locked an unlinked file. On Windows it deletes the file.
            with suppress(OSError):
                path.unlink()


def _get_writer_lock(temp_directory: Path) -> FileLock:
    """Return a lock that the operating system releases when its process ends."""
    return FileLock(temp_directory / "lock", blocking=False, thread_local=False)


def _set_permissions(temp_path: Path, target: Path) -> None:
    default_mode = temp_path.parent.stat().st_mode & 0o666
    for path in temp_path.parent.rglob("*"):  # safetensors creates its files with mode 0o600
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
            path.chmod(default_mode)
    if target.is_file() and temp_path.is_file():
        shutil.copymode(target, temp_path)


def _require_no_entries(target: Path) -> None:
    names = sorted(path.name for path in target.glob("*") if not _TEMP_NAME.fullmatch(path.name))
    if names:
        raise GzslError(
            f"{target} is no longer empty, and {format_truncated_list(names)} would be lost: "
            "choose another path"
        )


def _replace_target(swap: DirectorySwap) -> None:
    if not (swap.temp_path.is_dir() and swap.target.is_dir()):
        swap.temp_path.replace(swap.target)
        return
    try:
        swap.commit()
    finally:
        swap.roll_back()


def _remove_stale_temp_directories(prefix: Path, target: Path | None) -> None:
    """Delete unlocked temporary directories, except those with a backup that is still needed.

    The caller holds `_lock_target(prefix)`. Without `target`, nothing is rolled back.
    """
    for temp_directory in prefix.parent.glob(f"{prefix.name}-*/"):
        try:
            with _get_writer_lock(temp_directory):
                pass
        except OSError:  # a timeout if the writer is alive, or no permission for another user's
            continue
        swap = DirectorySwap(temp_directory, target or prefix)
        if target is not None:
            swap.roll_back()
        if swap.is_pending():
            logger.warning(
                f"{temp_directory} holds the backup of an interrupted write: restore or delete it"
            )
        else:
            shutil.rmtree(temp_directory, ignore_errors=True)

"""Checkpoint directories, from which a killed job resumes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from gzsl.io.files import read_json, write_json
from gzsl.log import logger
from gzsl.runtime import distributed


@dataclass(frozen=True)
class ResumeDir:
    """The checkpoint path of one part of a job. If `path` is None, checkpointing is disabled."""

    path: Path | None = None

    def __truediv__(self, name: str) -> ResumeDir:
        return ResumeDir(self.path and self.path / name)

    def number(self, compute: Callable[[], float]) -> float:
        """Return the value stored at `path`. If there is none, store that of `compute` first."""
        if self.path is None:
            return compute()
        if not self.path.exists():
            write_json(self.path, compute())
        return float(read_json(self.path))


NO_RESUME = ResumeDir()


@contextmanager
def open_resume_directory(
    root: Path, job_name: str, compute_key: Callable[[], str], remove_stale: bool
) -> Iterator[Path]:
    """Yield a locked checkpoint directory, which is kept on failure and deleted on success.

    Concurrent jobs never share a directory. All ranks of one job receive the same path.

    Args:
        root: The parent of all checkpoint directories.
        job_name: The prefix of the directory name.
        compute_key: Returns a hash of the job's inputs. Only a job with the same name and key
            resumes from the directory. It is called on the main process only.
        remove_stale: Whether success also deletes the job's unlocked directories of other keys.
    """
    with ExitStack() as locks:
        directory = distributed.compute_and_broadcast(
            lambda: _acquire_directory(root, f"{job_name}-{compute_key()}", locks)
        )
        yield directory
        distributed.barrier()
        if distributed.is_main_process():
            _remove_directory(directory)
    if remove_stale and distributed.is_main_process():
        for stale_directory in root.glob(f"{job_name}-*/"):
            with suppress(Timeout), _get_lock(stale_directory):
                _remove_directory(stale_directory)


def _get_lock(directory: Path) -> FileLock:
    """Return a non-blocking lock that the operating system releases when its process ends."""
    return FileLock(f"{directory}.lock", blocking=False)


def _acquire_directory(root: Path, prefix: str, locks: ExitStack) -> Path:
    """Return the first unlocked directory `<prefix>-<index>`, and add its lock to `locks`."""
    root.mkdir(exist_ok=True)
    for index in count():
        directory = root / f"{prefix}-{index}"
        with suppress(Timeout):
            locks.enter_context(_get_lock(directory))
            break
    directory.mkdir(exist_ok=True)
    if any(directory.iterdir()):
        logger.info(f"resuming from {directory}")
    return directory


def _remove_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):  # Windows cannot delete an open file
        Path(f"{directory}.lock").unlink()

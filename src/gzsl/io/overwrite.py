"""Output files that a command replaces only while they are exactly as it wrote them.

The SHA-256 of each output is recorded in the user's state directory, so the file needs no extra
column and no sidecar. A file without a matching record counts as the user's.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path

from gzsl.errors import GzslError
from gzsl.io.atomic import atomic_write
from gzsl.io.files import hash_file, write_text
from gzsl.io.pipeline_outputs import require_outside_pipeline


def require_replaceable(target: Path, command: str, overwrite: bool) -> None:
    """Raise `GzslError` unless `target` is absent, empty or an unmodified output of `command`.

    With `overwrite`, any regular file outside the pipeline's outputs is accepted.
    """
    require_outside_pipeline(target)
    if not target.exists():
        return
    if not target.is_file():
        raise GzslError(f"{target} exists and is not a regular file: choose another path")
    if not (overwrite or target.stat().st_size == 0 or _is_unmodified(target, command)):
        raise GzslError(
            f"{target} exists, and is not what `gzsl {command}` writes or has been edited or "
            "moved since: choose another path, or add --overwrite"
        )


@contextmanager
def write_output(target: Path, command: str, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `target`, and record its checksum.

    Symlinks are followed. Call `require_replaceable` before any slow work. The check is repeated
    after the block, since the user may have edited `target` in the meantime.
    """
    with atomic_write(target.resolve()) as temp_path:
        yield temp_path
        checksum = hash_file(temp_path)
        require_replaceable(target, command, overwrite)
    with suppress(OSError):  # without the record, replacing the file needs `overwrite`
        write_text(_get_record_path(target, command), checksum)


def _is_unmodified(target: Path, command: str) -> bool:
    try:
        return _get_record_path(target, command).read_bytes() == hash_file(target).encode()
    except OSError:
        return False


def _get_record_path(target: Path, command: str) -> Path:
    path_digest = hashlib.sha256(os.fsencode(target.resolve())).hexdigest()
    return user_state_path("gzsl", appauthor=False) / "checksums" / command / path_digest

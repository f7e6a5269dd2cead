"""Replacement of one directory by another, with a journal for rolling it back."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

TEMP_PREFIX = ".partial-"


@dataclass(frozen=True)
class DirectorySwap:
    """The renames that replace `target` by `temp_path`, with a backup in `temp_directory`.

    If `temp_directory` is inside `target`, the entries are renamed one by one. After each rename
    of `commit` or `roll_back`, the old or the new content is complete in one directory, and
    `roll_back` can continue from that state in another process.
    """

    temp_directory: Path
    target: Path

    @property
    def temp_path(self) -> Path:
        """The path at which the writer creates the new content."""
        return self.temp_directory / "new" / self.target.name

    @property
    def _backup(self) -> Path:
        """The complete old content."""
        return self.temp_directory / "old"

    @property
    def _partial_backup(self) -> Path:
        """Some of the old entries, while the others are in `target`."""
        return self.temp_directory / "old-partial"

    @property
    def _journal(self) -> Path:
        """The names of the new entries. The file exists while the swap is pending."""
        return self.temp_directory / "journal.json"

    @property
    def _in_place(self) -> bool:
        return self.temp_directory.parent == self.target

    def is_pending(self) -> bool:
        """Return whether `temp_directory` may hold the only copy of the old content."""
        return self._journal.exists()

    def commit(self) -> None:
        """Move the old content to the backup, and the new content to `target`."""
        names = sorted(path.name for path in self.temp_path.iterdir())
        self._journal.write_text(json.dumps(names), encoding="utf-8")
        if self._in_place:
            self._partial_backup.mkdir()
            for path in sorted(self.target.iterdir()):
                if not path.name.startswith(TEMP_PREFIX):  # these belong to writers
                    path.rename(self._partial_backup / path.name)
            self._partial_backup.rename(self._backup)
            for name in names:
                (self.temp_path / name).rename(self.target / name)
        else:
            self.target.rename(self._backup)
            self.temp_path.rename(self.target)
        self._journal.unlink()

    def roll_back(self) -> None:
        """Restore the old content of a pending swap, unless the new content is already in place.

        The swap stays pending if that would overwrite a path that has been created since.
        """
        if self.is_pending() and (
            self._restore_entries() if self._in_place else self._restore_directory()
        ):
            self._journal.unlink()

    def _restore_directory(self) -> bool:
        """Return False if `target` has been recreated with other content."""
        if self._backup.exists() and self.temp_path.exists():
            if self.target.is_dir() and not any(self.target.iterdir()):
                self.target.rmdir()
            if os.path.lexists(self.target):
                return False
            self._backup.rename(self.target)
        return True

    def _restore_entries(self) -> bool:
        """Return False if an old entry's name has been reused in `target`."""
        # The target directory may have been renamed since, so the name of `temp_path` can differ.
        temp_path = next(self.temp_path.parent.iterdir(), self.temp_path)
        if self._backup.exists():
            temp_path.mkdir(exist_ok=True)
            if not any(temp_path.iterdir()):
                return True
            for name in json.loads(self._journal.read_bytes()):
                if os.path.lexists(self.target / name) and not os.path.lexists(temp_path / name):
                    (self.target / name).rename(temp_path / name)
            self._backup.rename(self._partial_backup)
        for path in sorted(self._partial_backup.glob("*")):
            if not os.path.lexists(self.target / path.name):
                path.rename(self.target / path.name)
        return not any(self._partial_backup.glob("*"))

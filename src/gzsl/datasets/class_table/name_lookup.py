"""Matching of directory names and labels to class names."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from unicodedata import normalize

import numpy as np

from gzsl.datasets.class_table.class_text import convert_to_words
from gzsl.datasets.schema import Classes
from gzsl.datasets.tabular.table import KeyPredicate, normalize_name
from gzsl.errors import GzslError, format_suggestion

MISSPELLING_SIMILARITY = (
    0.85  # the similarity, from 0 to 1, above which two names are treated as a misspelling
)
_MAX_SPELL_CHECKED_NAMES = 100  # each is compared with every class
_MAX_LISTED_NAMES = 20
# Characters that are invisible, or that some file system rejects in a directory name.
_PATH_UNSAFE = re.compile(r'[/\\:*?"<>|\u200b-\u200d\u2060\ufeff\u00ad]|\.$')


def _compute_word_key(name: str) -> str:
    return convert_to_words(name).casefold()


def _compute_path_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", _PATH_UNSAFE.sub("", normalize("NFKC", name))).casefold()


_STRICT_KEY_FUNCTIONS: list[Callable[[str], str]] = [str, str.casefold]
_KEY_FUNCTIONS = [*_STRICT_KEY_FUNCTIONS, _compute_word_key, _compute_path_key]


class _NameIndex:
    """An index of class names under increasingly tolerant keys.

    A query matches the identical name, or else the only name that differs in case, consists of the
    same words, or differs in characters that a directory name cannot contain.
    """

    def __init__(self, class_names: Iterable[str]) -> None:
        self.indexes: dict[Callable[[str], str], dict[str, list[str]]] = {
            compute_key: {} for compute_key in _KEY_FUNCTIONS
        }
        for name in class_names:
            for compute_key, index in self.indexes.items():
                if compute_key is not _compute_path_key or _PATH_UNSAFE.search(name):
                    index.setdefault(compute_key(name), []).append(name)
            if "/" in name:  # the name creates nested directories, so the outer one matches
                key = _compute_path_key(name.partition("/")[0])
                self.indexes[_compute_path_key].setdefault(key, []).append(name)

    def find_match(self, query: str, reserved: Container[str] = ()) -> str | None:
        """Return the class that `query` matches, or None if there is none or it is ambiguous.

        Classes in `reserved`, which have an exact match elsewhere, match only up to case.
        """
        for compute_key, index in self.indexes.items():
            candidates = set(index.get(compute_key(normalize_name(query)), []))
            if compute_key not in _STRICT_KEY_FUNCTIONS:
                candidates = {name for name in candidates if name not in reserved}
            if candidates:
                return candidates.pop() if len(candidates) == 1 else None
        return None


def build_name_predicate(directory_names: Iterable[str]) -> KeyPredicate:
    """Return a predicate for whether a cell could match one of `directory_names`."""
    key_functions = (_compute_word_key, _compute_path_key)
    keys = {
        compute_key(normalize_name(name))
        for name in directory_names
        for compute_key in key_functions
    }

    def is_directory_name(cell: str) -> bool:
        return bool(cell) and any(compute_key(cell) in keys for compute_key in key_functions)

    return is_directory_name


def partition_names(
    queries: Iterable[str], class_names: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the class of each of `queries` that matches one, and the sorted unmatched queries."""
    index = _NameIndex(class_names)
    distinct = sorted(set(queries))
    reserved = set(map(normalize_name, distinct))
    matches = {
        query: match
        for query in distinct
        if (match := index.find_match(query, reserved)) is not None
    }
    return matches, [query for query in distinct if query not in matches]


def match_names(queries: Iterable[str], classes: Classes, subject: str) -> dict[str, str]:
    """Return the class of each of `queries`.

    Raise `GzslError` if any has none. `subject` is a plural noun for the queries in that message.
    """
    matches, unmatched = partition_names(queries, classes.name)
    if unmatched:
        unused_classes = set(classes.name) - set(matches.values())
        listing = ", ".join(
            f"{name!r}{format_suggestion(name, unused_classes)}"
            for name in unmatched[:_MAX_LISTED_NAMES]
        )
        raise GzslError(
            f"{len(unmatched)} {subject} match no class, and so have no descriptor: {listing}. "
            "Correct the name, or add a row to the class table"
        )
    return matches


def find_class(query: str, class_names: np.ndarray) -> str:
    """Return the one of a model's `class_names` that `query` matches, or raise `GzslError`."""
    match = _NameIndex(class_names).find_match(query)
    if match is None:
        raise GzslError(f"the model has no class {query!r}{format_suggestion(query, class_names)}")
    return match


def reject_misspelled_names(unmatched: Sequence[str], classes_without_images: set[str]) -> None:
    """Raise `GzslError` if a directory name in `unmatched` resembles a class without images.

    Such a directory would otherwise become a separate class. Names that contain different numbers
    are never misspellings of each other.
    """
    for name in unmatched[:_MAX_SPELL_CHECKED_NAMES]:
        numbers = re.findall(r"\d+", name)
        candidates = [
            candidate
            for candidate in sorted(classes_without_images)
            if re.findall(r"\d+", candidate) == numbers
        ]
        if hint := format_suggestion(name, candidates, MISSPELLING_SIMILARITY):
            raise GzslError(
                f"the directory {name!r}{hint} matches no class. Correct the name or, if it is "
                "another class, add a row for it to the class table"
            )

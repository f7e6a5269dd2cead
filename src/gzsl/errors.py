"""The exception type for invalid input, and the formatting of error messages."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError


class GzslError(ValueError):
    """An error in the user's input or settings. The message names the cause and the remedy."""


def format_truncated_list(items: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `items`, quoted, and the number of omitted items."""
    quoted_items = [repr(str(item)) for item in items]
    omitted_count = len(quoted_items) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_items[:max_count]) + suffix


def format_suggestion(word: str, candidates: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return " (did you mean '...'?)" with the candidate most similar to `word`, ignoring case.

    Return an empty string if no candidate has a difflib ratio of at least `min_similarity`.
    """
    by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.casefold(), by_casefold, n=1, cutoff=min_similarity)
    return f" (did you mean {by_casefold[matches[0]]!r}?)" if matches else ""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with status 1 and a message, without a traceback, on invalid input or an I/O error."""
    try:
        yield
    except (GzslError, OSError, SafetensorError) as error:  # safetensors wraps I/O errors
        sys.exit(f"error: {error}")

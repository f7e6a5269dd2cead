"""Conversion of class names and descriptions to the text that a language model reads."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from gzsl.datasets.schema import ClassText
from gzsl.datasets.tabular.cells import normalize_missing_cells
from gzsl.datasets.tabular.table import Table, normalize_name

MAX_CHARACTERS_PER_CLASS = 20_000
# An unambiguous index: WordNet's 'n02085620-', '001.' or '12)' before a word, or a leading zero.
_INDEX_PREFIX = re.compile(r"^(?:n\d{8}[-_ ]|(?:\d+ )?\d+[.)] ?(?=[^\d\s])|0\d+[-_ ](?=[^\d\s]))")
# A number that is either an index or a quantity, and its separator.
_NUMBER_PREFIX = re.compile(r"(\d{1,9})([-_]+)(?=[^\W\d_])")
# A number before one of these is a quantity, as in '3-toed_sloth' or '50_mph'.
_UNIT = re.compile(
    r"(?:[mck]?m|[mk]?g|ml|ft|lbs?|oz|mph|km[ _/]?h|kph|inch(?:es)?|percent|degrees?|bit|way|ply"
    r"|(?:cent|euro|dollar|pound|rupee|hour|day|week|month|year|star|door|pin|lane|seater)s?"
    r"|wheel(?:s|ed|er)?|stroke|cylinder|spot(?:ted)?|toed|lined|banded|legged|sided)(?![^\W_])",
    re.IGNORECASE,
)
_WORD_SEPARATOR = re.compile(r"_|(?<=\w)[-+](?=[^\W\d_])|(?<=_)[-+](?=_)")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")


def convert_to_words(name: str) -> str:
    """Return `name` as space-separated words without an index prefix, or unchanged if none remain.

    '001.Black_footed_Albatross' becomes 'Black footed Albatross', and 'SeaLake' 'Sea Lake'.
    """
    unprefixed = _INDEX_PREFIX.sub("", _normalize_text(name))
    words = _WORD_SEPARATOR.sub(" ", unprefixed).split()
    if len(words) == 1:
        words = _CAMEL_CASE_BOUNDARY.split(words[0])
    return " ".join(words) or name


def has_words(name: str) -> bool:
    """Return whether `name` has two consecutive letters, or a syllabic or logographic character."""
    words = convert_to_words(name)
    return bool(re.search(r"[^\W\d_]{2}", words)) or "Lo" in map(unicodedata.category, words)


def convert_names_to_words(names: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    """Return each of `names` as words, without an index such as that of '1_cat'.

    `known` are the classes of the model that `names` are added to. A number is kept where it alone
    distinguishes two classes.
    """
    all_names = {_normalize_text(name) for name in (*names, *known)}
    unprefixed = {
        match.string: convert_to_words(match.string[match.end() :])
        for match in _find_index_prefixes(all_names)
    }
    counts = Counter(
        (unprefixed.get(name) or convert_to_words(name)).casefold() for name in all_names
    )
    unique = {name: words for name, words in unprefixed.items() if counts[words.casefold()] == 1}
    return [unique.get(_normalize_text(name)) or convert_to_words(name) for name in names]


def read_class_texts(
    table: Table,
    name_header: str | None,
    description_headers: Sequence[str],
    known: Iterable[str] = (),
) -> list[ClassText]:
    """Return the name and the sentences of each row, and record overlong texts as errors.

    A non-blank cell of the column `name_header` replaces the row's key. In the columns
    `description_headers`, '|' or a line break separates sentences.
    `known` is as for `convert_names_to_words`.
    """
    default_names = convert_names_to_words(table.keys, known)
    name_cells = [""] * len(default_names)
    if name_header:
        name_cells = normalize_missing_cells(table.columns[name_header])
    columns = [normalize_missing_cells(table.columns[header]) for header in description_headers]
    texts = []
    for index, default_name in enumerate(default_names):
        name = _normalize_text(name_cells[index]) or default_name
        parts = (part for cells in columns for part in re.split(r"[|\n]", cells[index]))
        sentences = [sentence for part in parts if (sentence := _normalize_text(part))]
        length = len(name) + sum(map(len, sentences))
        if length > MAX_CHARACTERS_PER_CLASS:
            table.add_error(
                index,
                f"{length:,} characters of text; the limit is {MAX_CHARACTERS_PER_CLASS:,}. "
                "Shorten the description",
            )
        texts.append(ClassText(name, sentences))
    return texts


def _find_index_prefixes(names: Iterable[str]) -> list[re.Match[str]]:
    """Return the leading numbers that are indices. Names without a number have no effect.

    Numbers are indices if there are several, or if one is 0 or 1. A number before a unit is one
    only if it continues the others' sequence, as in '1_circle', '2_square', '3_star'.
    """
    prefixes = [match for name in names if (match := _NUMBER_PREFIX.match(name))]
    quantities = {match for match in prefixes if _UNIT.match(match.string, match.end())}
    indices = [match for match in prefixes if match not in quantities]
    separators = {match[2] for match in indices}
    unused = set(range(len(prefixes) + 1)) - {int(match[1]) for match in indices}
    indices += [match for match in quantities if match[2] in separators and int(match[1]) in unused]
    numbers = {int(match[1]) for match in indices}
    return indices if len(numbers) > 1 or numbers <= {0, 1} else []


def _normalize_text(text: str) -> str:
    """Return `text` in NFC with single spaces, the form that language models are trained on."""
    return " ".join(normalize_name(text).split())

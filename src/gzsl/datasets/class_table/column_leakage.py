"""Detection of attribute columns that identify rows or leak the seen/unseen split."""

import math
import re
from collections import Counter

import numpy as np

_IDENTIFIER_HEADER = re.compile(r"(.*[\W_])?(id|uuid|sku|url)|#|no\.?|index|unnamed: \d+")
_MIN_ROWS = 5  # in a shorter column, values are often distinct by chance
_MIN_IDENTIFIER_DIGITS = 8
_MIN_ROC_AUC = 0.85  # the effect size that the rank test also requires
# Significance levels for the whole table, with Bonferroni correction. That of the t-test is
# stricter because attributes are often far from normally distributed.
_RANK_TEST_ALPHA = 0.01
_T_TEST_ALPHA = 1e-4
_MAX_PERMUTATION_COUNT = 10**99  # keeps the exact p-value within the float range


def is_identifier_column(header: str, cells: list[str], categories: list[str] | None) -> bool:
    """Return whether a column holds URLs, serial numbers or other per-row identifiers.

    `categories` lists the categories of all `cells` with repetitions; None for a numeric column.
    """
    values = [cell for cell in cells if cell]
    if any("://" in value for value in values):
        return True
    if len(set(values)) < len(values):
        return False
    if _IDENTIFIER_HEADER.fullmatch(header):
        return True
    if len(values) < _MIN_ROWS:
        return False
    if categories is not None:  # a category of a single class cannot transfer to another class
        return max(Counter(categories).values()) == 1
    if not all(value.isdecimal() for value in values):
        return False
    is_consecutive = max(map(int, values)) - min(map(int, values)) == len(values) - 1
    has_fixed_length = len(set(map(len, values))) == 1
    return is_consecutive or (has_fixed_length and len(values[0]) >= _MIN_IDENTIFIER_DIGITS)


def find_split_leakage(blocks: list[np.ndarray], unseen: np.ndarray) -> list[bool]:
    """Return for each column whether it separates seen from unseen classes significantly.

    Such a column, for example an image count, shifts all unseen classes in a way that validation on
    seen classes cannot detect. Each of `blocks` is one encoded column, `(classes, width)`, with NaN
    for missing values. `unseen` is a mask `(classes,)`.
    """
    if not blocks or unseen.sum() < 1 or (~unseen).sum() < 2:
        return [False] * len(blocks)
    augmented = [_append_shared_category_indicator(block, unseen) for block in blocks]
    values = np.hstack(augmented)
    is_significant = _run_rank_test(values, unseen) | _run_gap_test(values, unseen)
    boundaries = np.cumsum([block.shape[1] for block in augmented])[:-1]
    return [bool(part.any()) for part in np.split(is_significant, boundaries)]


def _append_shared_category_indicator(block: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Append to a categorical block whether each class shares a category with another seen class.

    Categories leak jointly if unseen classes share none with seen classes.
    """
    if block.shape[1] == 1:
        return block
    other_seen_counts = np.nansum(block[~unseen], axis=0) - np.where(unseen[:, None], 0, block)
    return np.c_[block, (block * (other_seen_counts > 0)).max(axis=1)]


def _run_rank_test(values: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `values` that a two-sided Mann–Whitney U test rejects.

    The p-value is the tie-corrected normal approximation. If the groups do not overlap, it is the
    exact `2 / C(classes, unseen classes)`.
    """
    from scipy.stats import mannwhitneyu  # slow to import

    p_values = np.ones(values.shape[1])
    is_present = ~np.isnan(values)
    unseen_counts = is_present[unseen].sum(axis=0)
    seen_counts = is_present[~unseen].sum(axis=0)
    pair_counts = unseen_counts * seen_counts
    columns = np.flatnonzero(pair_counts)
    if not len(columns):
        return np.zeros(values.shape[1], bool)
    result = mannwhitneyu(
        values[unseen][:, columns],
        values[~unseen][:, columns],
        use_continuity=False,
        method="asymptotic",
        nan_policy="omit",
    )
    p_values[columns] = result.pvalue
    roc_auc = np.full(values.shape[1], 0.5)
    roc_auc[columns] += np.abs(result.statistic - pair_counts[columns] / 2) / pair_counts[columns]
    for column in np.flatnonzero(roc_auc == 1):
        class_count = unseen_counts[column] + seen_counts[column]
        permutation_count = math.comb(class_count, unseen_counts[column])
        p_values[column] = 2 / min(permutation_count, _MAX_PERMUTATION_COUNT)
    return np.asarray((roc_auc >= _MIN_ROC_AUC) & (p_values * values.shape[1] <= _RANK_TEST_ALPHA))


def _run_gap_test(values: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Return a mask of the columns whose groups do not overlap and that Student's t-test rejects.

    The rank test has no power with few unseen classes, whereas this one detects a gap that is much
    wider than the spread. It must also reject on a logarithmic (arcsinh) scale, on which an extreme
    value of a heavy-tailed attribute, such as mass, is not an outlier.
    """
    from scipy.stats import ttest_ind_from_stats  # slow to import

    seen_values = np.ma.masked_invalid(values[~unseen])
    unseen_values = np.ma.masked_invalid(values[unseen])
    is_below = unseen_values.max(axis=0) < seen_values.min(axis=0)
    is_above = unseen_values.min(axis=0) > seen_values.max(axis=0)
    is_significant = np.ma.filled(is_below | is_above, False)
    scale = np.ma.median(np.abs(seen_values), axis=0) / 1000
    log_groups = (np.arcsinh(seen_values / scale), np.arcsinh(unseen_values / scale))
    for seen_group, unseen_group in ((seen_values, unseen_values), log_groups):
        with np.errstate(divide="ignore", invalid="ignore"):
            result = ttest_ind_from_stats(
                *_summarize_group(seen_group), *_summarize_group(unseen_group)
            )
        # Without variance in either group, the statistic is infinite and carries no evidence.
        is_significant &= np.isfinite(result.statistic)
        is_significant &= result.pvalue * values.shape[1] <= _T_TEST_ALPHA
    return np.asarray(is_significant)


def _summarize_group(values: np.ma.MaskedArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's mean, sample standard deviation (0 for one value) and value count."""
    mean = np.ma.filled(values.mean(axis=0), np.nan)
    std = np.ma.filled(values.std(axis=0, ddof=1), 0)
    return mean, std, values.count(axis=0)

"""Comparison of experiments, ranked by validation H so that a sweep does not tune on test data.

A row is one configuration on one dataset, aggregated over its seeds. Rows are ranked only against
rows with the same splits.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from gzsl.errors import GzslError, format_suggestion, format_truncated_list
from gzsl.metrics.accuracy import TEST_NAMES
from gzsl.report.differences import Difference, compute_paired_difference
from gzsl.report.experiments import FOLDS, PREDICTIONS, Experiment

MISSING = "–"
_SEED_PARAMS = ("seed", "backbone.seed", "data.seed")
_METRIC_BY_COLUMN = {
    "validation H": "validation.H",
    **{name: name for name in TEST_NAMES},
    "Gaussian H": "baseline.H",
    "zero-shot H": "zero_shot.H",
}
_FILE_BY_DIFFERENCE_COLUMN = {
    "validation difference": FOLDS,
    "validation interval": FOLDS,
    "H difference": PREDICTIONS,
    "H interval": PREDICTIONS,
}
_METRIC_BY_FILE = {FOLDS: "validation.H", PREDICTIONS: "H"}
_LOWER_IS_BETTER = ("ece",)
_FOLD_ACCURACY = "fold_accuracy"


@dataclass(frozen=True)
class Cell:
    """A formatted cell. That of a metric also has a score, of which higher is better."""

    text: str
    score: float | None = None


@dataclass(frozen=True)
class Table:
    """A comparison. Each of `groups` is a list of rows that are ranked against each other."""

    header: list[str]
    groups: list[list[list[Cell]]]


@dataclass(frozen=True, eq=False)
class _Row:
    runs: list[Experiment]  # one for each distinct set of seeds
    names: list[str]  # of all experiments, including those that repeat a set of seeds
    committed: bool

    @property
    def first_run(self) -> Experiment:
        return self.runs[0]

    @property
    def is_finished(self) -> bool:
        return self.first_run.state == "done"

    @property
    def splits(self) -> str:
        return " ".join(sorted({run.split for run in self.runs}))

    def compute_mean(self, metric: str) -> float | None:
        values = [value for run in self.runs if (value := run.metrics.get(metric)) is not None]
        return statistics.mean(values) if values else None


_METADATA_COLUMNS: dict[str, Callable[[_Row], str]] = {
    "experiments": lambda row: " ".join(run.name for run in row.runs),
    "data": lambda row: row.first_run.data,
    "split": lambda row: row.splits,
    "inputs": lambda row: row.first_run.inputs,
    "code": lambda row: row.first_run.code,
    "state": lambda row: row.first_run.state,
    "runs": lambda row: str(len(row.runs)),
}


def format_mean_and_std(values: Sequence[float | None]) -> str:
    """Return 'mean ± sample standard deviation' of `values`, ignoring None.

    A single value is returned alone, and no value gives `MISSING`.
    """
    present = [value for value in values if value is not None]
    if len(present) < 2:
        return f"{present[0]:.1f}" if present else MISSING
    return f"{statistics.mean(present):.1f} ± {statistics.stdev(present):.1f}"


def compare_experiments(
    experiments: Sequence[Experiment],
    columns: Sequence[str] = (),
    against: str | None = None,
    for_paper: bool = False,
) -> Table:
    """Aggregate `experiments` over seeds, and return them grouped and ranked.

    `columns` may name default columns, params and metrics; if empty, the defaults are used.
    Differences are relative to the row of the experiment named `against`, or else to each group's
    committed run, or else to its best row. `for_paper` omits unfinished runs and metadata columns.
    Raise `GzslError` if there are no experiments, or if a column or `against` is unknown.
    """
    experiments = [run for run in experiments if run.state == "done" or not for_paper]
    if not experiments:
        raise GzslError("no experiment has finished")
    varying_params = _find_varying_params(experiments)
    groups = _group_rows(_build_rows(experiments, varying_params))
    rows = [row for group in groups for row in group]
    against_row = next((row for row in rows if against in row.names), None)
    if against is not None and (against_row is None or not against_row.is_finished):
        listing = format_truncated_list([run.name for run in experiments if run.state == "done"])
        raise GzslError(f"no finished experiment is named {against!r}; there are {listing}")
    header = list(columns) or _select_default_columns(
        rows, varying_params, for_paper, has_reference=against is not None
    )
    valid_columns = {*_METADATA_COLUMNS, *_METRIC_BY_COLUMN, *_FILE_BY_DIFFERENCE_COLUMN}
    valid_columns |= {name for run in experiments for name in (*run.params, *run.metrics)}
    for name in header:
        if name not in valid_columns:
            raise GzslError(f"there is no column {name!r}{format_suggestion(name, valid_columns)}")
    cell_groups = []
    for group in groups:
        reference = against_row or next((row for row in group if row.committed), group[0])
        cell_groups.append(
            [[_build_cell(row, name, reference) for name in header] for row in group]
        )
    return Table(header, cell_groups)


def _find_varying_params(experiments: Sequence[Experiment]) -> list[str]:
    """Return the params, other than seeds, whose value differs between `experiments`."""
    names = dict.fromkeys(name for run in experiments for name in run.params)
    return [
        name
        for name in names
        if name not in _SEED_PARAMS and len({str(run.params.get(name)) for run in experiments}) > 1
    ]


def _build_rows(experiments: Sequence[Experiment], varying_params: list[str]) -> list[_Row]:
    """Return one row for each set of experiments that differ only in their seeds."""
    runs_by_configuration: dict[tuple[str, ...], list[Experiment]] = {}
    for run in sorted(experiments, key=lambda run: (not run.committed, run.name)):
        values = (str(run.params.get(name)) for name in varying_params)
        configuration = (*values, run.code, run.data, run.inputs, run.state)
        runs_by_configuration.setdefault(configuration, []).append(run)
    rows = []
    for runs in runs_by_configuration.values():
        # Repeated seeds give identical results, which would understate the standard deviation.
        run_by_seeds: dict[str, Experiment] = {}
        for run in runs:
            seeds = [run.params.get(name) for name in _SEED_PARAMS]
            key = str(seeds) if run.state == "done" else run.name
            if key not in run_by_seeds or not _has_cached_outputs(run_by_seeds[key]):
                run_by_seeds[key] = run
        names = [run.name for run in runs]
        rows.append(_Row(list(run_by_seeds.values()), names, runs[0].committed))
    return rows


def _has_cached_outputs(experiment: Experiment) -> bool:
    """Return whether the outputs are in DVC's cache. A fresh clone has only the metrics."""
    return all(path.is_file() for path in experiment.files.values())


def _group_rows(rows: list[_Row]) -> list[list[_Row]]:
    """Group `rows` by data and splits, and rank each group. Groups of unfinished runs are last."""
    groups: dict[tuple[bool, str, str], list[_Row]] = {}
    for row in sorted(rows, key=_get_rank_key):
        groups.setdefault((not row.is_finished, row.first_run.data, row.splits), []).append(row)
    return [groups[key] for key in sorted(groups)]


def _get_rank_key(row: _Row) -> list[float]:
    """Sort by descending validation H, and rows without an estimate by their fold accuracy."""
    values = (row.compute_mean(metric) for metric in ("validation.H", _FOLD_ACCURACY))
    return [math.inf if value is None else -value for value in values]


def _select_default_columns(
    rows: list[_Row], varying_params: list[str], for_paper: bool, has_reference: bool
) -> list[str]:
    """Return the default header.

    A hash column is included if it distinguishes rows that the other columns do not. Unless
    `for_paper` is set, the data, code and split hashes are also included whenever they vary.
    """
    finished = [row for row in rows if row.is_finished]
    columns = list(varying_params)

    def count_distinct_rows(names: list[str]) -> int:
        return len({tuple(_build_cell(row, name, row).text for name in names) for row in finished})

    for name in ("data", "code", "inputs", "split"):
        is_distinguishing = count_distinct_rows([*columns, name]) > count_distinct_rows(columns)
        is_varying = count_distinct_rows([name]) > 1
        if is_distinguishing or (is_varying and not for_paper and name != "inputs"):
            columns.append(name)
    if any(
        row.compute_mean("validation.H") is None and row.compute_mean(_FOLD_ACCURACY) is not None
        for row in finished
    ):
        columns.append(_FOLD_ACCURACY)
    if not for_paper:
        metric_columns = [*_METRIC_BY_COLUMN, *_FILE_BY_DIFFERENCE_COLUMN]
        return ["experiments", *columns, "state", "runs", *metric_columns]
    columns += [
        column
        for column, metric in _METRIC_BY_COLUMN.items()
        if any(row.compute_mean(metric) is not None for row in finished)
    ]
    return [*columns, "H difference", "H interval"] if has_reference else columns


def _build_cell(row: _Row, column: str, reference: _Row) -> Cell:
    if column in _METADATA_COLUMNS:
        return Cell(_METADATA_COLUMNS[column](row))
    if column in _FILE_BY_DIFFERENCE_COLUMN:
        difference = _compute_difference(row, reference, _FILE_BY_DIFFERENCE_COLUMN[column])
        if difference is None:
            return Cell("reference" if row is reference and row.is_finished else MISSING)
        if column.endswith("interval"):
            return Cell(f"[{difference.low:+z.1f}, {difference.high:+z.1f}]")
        return Cell(f"{difference.value:+z.1f}")
    if column in row.first_run.params:
        return Cell(" ".join(dict.fromkeys(str(run.params[column]) for run in row.runs)))
    metric = _METRIC_BY_COLUMN.get(column, column)
    mean = row.compute_mean(metric)
    sign = -1 if metric in _LOWER_IS_BETTER else 1
    text = format_mean_and_std([run.metrics.get(metric) for run in row.runs])
    return Cell(text, None if mean is None else sign * round(mean, 1))


@lru_cache(1)
def _compute_difference(row: _Row, reference: _Row, file: str) -> Difference | None:
    """Return the difference of the two displayed means, with the paired interval centred on it.

    Return None if either row lacks the metric, or if their runs cannot be paired.
    """
    metric = _METRIC_BY_FILE[file]
    mean = row.compute_mean(metric)
    reference_mean = reference.compute_mean(metric)
    if row is reference or mean is None or reference_mean is None:
        return None
    runs, reference_runs = (
        [run for run in operand.runs if run.metrics.get(metric) is not None]
        for operand in (row, reference)
    )
    if (paired := compute_paired_difference(runs, reference_runs, file)) is None:
        return None
    return paired.shift_to(round(mean, 1) - round(reference_mean, 1))

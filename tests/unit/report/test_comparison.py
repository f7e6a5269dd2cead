"""Ranking, aggregation and formatting of experiments."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gzsl.errors import GzslError
from gzsl.io.parquet import write_parquet
from gzsl.report.comparison import compare_experiments
from gzsl.report.differences import compute_paired_difference
from gzsl.report.experiments import FOLDS, PREDICTIONS, Experiment
from gzsl.report.formats import FORMATS


def create_experiment(name, method, validation_h, test_h, seed=0, data="d", split="s", **fields):
    params = {"seed": seed, "data.seed": split, "hybrid.method": method, "hybrid.steps": 5}
    metrics = {"validation.H": validation_h, "H": test_h, "baseline.H": 50, "ece": test_h / 10}
    return Experiment(name, "done", params, metrics, "c", data, split, **fields)


def render_comparison(experiments, output_format="csv", **options):
    """Return the formatted comparison; for CSV, parsed into one dictionary per row."""
    text = FORMATS[output_format](
        compare_experiments(experiments, for_paper=output_format == "latex", **options)
    )
    return list(csv.DictReader(io.StringIO(text))) if output_format == "csv" else text


SWEEP = [
    Experiment("x", "failed", {"seed": 0, "hybrid.method": "=c", "hybrid.steps": 5}),
    create_experiment("main", "a_1", 70, 99, committed=True),
    create_experiment("b0", "b", 80, 60),
    create_experiment("b0-again", "b", 80, 60),
    create_experiment("b1", "b", 82, 64, seed=1),
]


def test_rows_rank_by_validation_and_pool_seeds():
    columns = ("experiments", "hybrid.method", "state", "runs", "H", "Gaussian H", "zero-shot H")
    assert [[row[name] for name in columns] for row in render_comparison(SWEEP)] == [
        ["b0 b1", "b", "done", "2", "62.0 ± 2.8", "50.0 ± 0.0", "–"],
        ["main", "a_1", "done", "1", "99.0", "50.0", "–"],
        ["x", "'=c", "failed", "1", "–", "–", "–"],
    ]
    assert "hybrid.steps" not in render_comparison(SWEEP)[0]


@pytest.mark.parametrize("seed", [0, 1])
def test_other_data_is_neither_hidden_nor_pooled(seed):
    runs = [
        create_experiment("a", "m", 80, 84.1),
        create_experiment("b", "m", 90, 41.5, seed, data="e", split="t"),
    ]
    assert [(row["data"], row["H"]) for row in render_comparison(runs)] == [
        ("d", "84.1"),
        ("e", "41.5"),
    ]
    assert render_comparison(runs, "markdown").count("| experiments |") == 2


def test_other_splits_are_pooled_but_not_ranked_together():
    runs = [
        create_experiment("a", "m", 80, 70),
        create_experiment("b", "n", 90, 70, split="t"),
        create_experiment("c", "o", 85, 70),
    ]
    assert [[row[0].text for row in rows] for rows in compare_experiments(runs).groups] == [
        ["c", "a"],
        ["b"],
    ]
    runs_on_both_splits = [
        create_experiment(method + split, method, validation_h, 70, split=split)
        for method, validation_h in (("m", 80), ("n", 90))
        for split in "st"
    ]
    assert [
        [row[0].text for row in rows] for rows in compare_experiments(runs_on_both_splits).groups
    ] == [["ns nt", "ms mt"]]


def test_latex_escapes_cells_and_bolds_the_best_values():
    assert render_comparison(
        SWEEP, "latex", columns=["hybrid.method", "H", "ece"]
    ).splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\hline",
        r"hybrid.method & H & ece \\",
        r"\hline",
        r"b & 62.0 $\pm$ 2.8 & \textbf{6.2 $\pm$ 0.3} \\",
        r"a\_1 & \textbf{99.0} & 9.9 \\",
        r"\hline",
        r"\end{tabular}",
    ]
    default_header = render_comparison(SWEEP, "latex").splitlines()[2]
    assert default_header == r"hybrid.method & validation H & H & Gaussian H \\"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"columns": ["hybrid.metod"]}, "did you mean 'hybrid.method'"), ({"against": "x"}, "'b0'")],
)
def test_unknown_name_error_lists_alternatives(options, message):
    with pytest.raises(GzslError, match=message):
        compare_experiments(SWEEP, **options)


def test_difference_is_paired(tmp_path):
    """Two runs share 800 errors, and one has 40 more. An unpaired interval would be ±2.5."""
    indices = np.arange(4000)
    labels = indices % 10
    runs = []
    for name, error_count in (("a", 800), ("b", 840)):
        columns = {
            "label": labels,
            "predicted": labels + (indices < error_count),
            "unseen": labels < 5,
        }
        write_parquet(tmp_path / name, columns, {})
        runs.append(
            create_experiment(
                name, name, 80, 100 - error_count / 40, files={PREDICTIONS: tmp_path / name}
            )
        )
    difference = compute_paired_difference(runs[:1], runs[1:], PREDICTIONS)
    assert difference.value == pytest.approx(1)
    assert difference.high - difference.low == pytest.approx(
        392 * (0.01 * 0.99 / 4000) ** 0.5, rel=0.1
    )
    differences = [
        (row["H difference"], row["H interval"]) for row in render_comparison(runs, against="b")
    ]
    assert differences == [("+1.0", "[+0.7, +1.3]"), ("reference", "reference")]
    (tmp_path / "b").unlink()
    assert compute_paired_difference(runs[:1], runs[1:], PREDICTIONS) is None


def write_outcomes(path, error_count):
    """Write 100 rows of 10 classes, with errors in the first `error_count`, as both files."""
    labels = np.arange(100) % 10
    columns = {"label": labels, "right": np.arange(100) >= error_count, "unseen": labels < 5}
    write_parquet(path, columns, {})
    return {FOLDS: path, PREDICTIONS: path}


@pytest.fixture(scope="module")
def outcome_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outcomes")
    return {count: write_outcomes(directory / str(count), count) for count in (10, 30)}


PERCENTAGES = st.lists(st.integers(0, 10_000).map(lambda n: n / 100), min_size=1, max_size=3)


@given(PERCENTAGES, PERCENTAGES)
def test_difference_is_that_of_the_displayed_means(outcome_files, values, reference_values):
    """The files always favour setting a by 20 points, whatever its metrics are."""
    runs = [
        create_experiment(
            f"{method}{seed}", method, value, 100 - value, seed, files=outcome_files[error_count]
        )
        for method, method_values, error_count in (("a", values, 10), ("b", reference_values, 30))
        for seed, value in enumerate(method_values)
    ]
    rows = {row["hybrid.method"]: row for row in render_comparison(runs, against="b0")}
    for column, prefix in (("validation H", "validation"), ("H", "H")):
        mean, reference_mean = (float(rows[method][column].split()[0]) for method in "ab")
        difference = float(rows["a"][f"{prefix} difference"])
        low, high = json.loads(rows["a"][f"{prefix} interval"].replace("+", ""))
        assert difference == pytest.approx(mean - reference_mean)
        assert low <= difference <= high and low < high


def test_no_difference_between_different_sets_of_splits(outcome_files):
    runs = [
        create_experiment(method + split, method, 80, 70, split=split, files=outcome_files[10])
        for method, split in ("as", "at", "bs")
    ]
    row = next(row for row in render_comparison(runs, against="bs") if row["hybrid.method"] == "a")
    assert row["H difference"] == row["validation interval"] == "–"


def test_paired_difference_weighs_runs_as_the_displayed_mean_does(outcome_files):
    def create_run(split, error_count):
        return create_experiment("run", "m", 0, 0, split=split, files=outcome_files[error_count])

    runs = [create_run("s", 10), create_run("s", 10), create_run("t", 30)]
    reference_runs = [create_run("s", 30), create_run("t", 30)]
    actual = compute_paired_difference(runs, reference_runs, PREDICTIONS)
    assert actual.value == pytest.approx((90 + 90 + 70) / 3 - 70)


@pytest.mark.parametrize("output_format", FORMATS)
def test_rows_without_an_estimate_are_not_ranked_by_test_metrics(outcome_files, output_format):
    h_by_name = {"a": (None, 60), "b": (None, 99), "c": (None, 10), "d": (0, 5)}
    runs = [
        create_experiment(name, name, *pair, files=outcome_files[10])
        for name, pair in h_by_name.items()
    ]
    rows = render_comparison(runs)
    assert [row["experiments"] for row in rows] == ["d", "a", "b", "c"]
    assert [row["validation difference"] for row in rows] == ["reference", "–", "–", "–"]
    assert [row["H difference"] for row in rows] == ["reference", "+55.0", "+94.0", "+5.0"]
    text = FORMATS[output_format](compare_experiments(runs[:3], for_paper=output_format == "latex"))
    assert text.index("60.0") < text.index("99.0") < text.index("10.0")


def test_accuracies_are_default_columns_and_may_be_absent():
    old = create_experiment("old", "a", 80, 70)
    new = create_experiment("new", "b", 70, 70)
    new = replace(new, metrics=new.metrics | {"accuracy": 91.26, "balanced_accuracy": 88})
    actual = [(row["accuracy"], row["balanced_accuracy"]) for row in render_comparison([old, new])]
    assert actual == [("–", "–"), ("91.3", "88.0")]
    assert render_comparison([old], columns=["accuracy"]) == [{"accuracy": "–"}]

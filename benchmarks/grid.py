"""Update "Small tasks" and "The estimate" in docs/accuracy.md.

Usage: python -m benchmarks.grid DIRECTORY, which holds an .npz file of cached features for each
dataset. The exit status is 1 if a cell's mean is more than 2 points below that of the better peer.
"""

import argparse
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from tqdm import tqdm

from benchmarks.grid_scores import score_task
from benchmarks.grid_tasks import Cell, FeatureSet, draw_task, list_cells, read_feature_sets
from benchmarks.pages import ACCURACY_PAGE, update_page
from benchmarks.runs import Result
from gzsl.config.params import Params, load_params
from gzsl.report.markup import format_markdown_table

TOLERANCE = 2.0  # points of balanced accuracy below the better peer
# Only tasks with at least 12 seen classes train networks, which takes a minute for each.
UNTRAINED = {"hybrid.steps": 0, "train_classifier.steps": 0}
_CELL_COLUMNS = [field.name for field in fields(Cell)]
_METHODS = ["gzsl", "zero_shot", "probe"]


def score_grid(
    feature_sets: Mapping[str, FeatureSet],
    cells: Sequence[Cell],
    draw_count: int,
    params: Params,
    job_count: int = 1,
) -> pd.DataFrame:
    """Return a row for each cell, dataset and draw, with the results of `score_task`."""
    jobs = [
        delayed(_score_draw)(name, feature_set, cell, draw, params)
        for cell in cells
        for name, feature_set in feature_sets.items()
        for draw in range(draw_count)
    ]
    results = Parallel(job_count, return_as="generator")(jobs)
    return pd.DataFrame(tqdm(results, "grid", len(jobs), unit="task", delay=2))


def _score_draw(
    name: str, feature_set: FeatureSet, cell: Cell, draw: int, params: Params
) -> Result:
    rng = np.random.default_rng(zlib.crc32(f"{name} {cell} {draw}".encode()))
    scores = score_task(draw_task(feature_set, cell, rng), params, with_estimate=True)
    return {"dataset": name, **asdict(cell), **scores}


def compute_margins(results: pd.DataFrame, by: Sequence[str] = ()) -> pd.DataFrame:
    """Return each cell's mean accuracies, and gzsl's `margin` over the better peer.

    `by` are further columns to group by, such as `dataset`.
    """
    means = results.groupby([*by, *_CELL_COLUMNS], sort=False)[_METHODS].mean()
    best_peer_accuracy = means[["zero_shot", "probe"]].max(axis=1)
    return means.assign(margin=means.gzsl - best_peer_accuracy).reset_index()


def _format_cell_table(margins: pd.DataFrame) -> str:
    columns = {
        "real names": (True, False),
        "real names, a third unseen": (True, True),
        "codes": (False, False),
        "codes, a third unseen": (False, True),
    }
    rows = []
    for shape, cells in margins.groupby(["class_count", "label_count"], sort=False):
        texts = {
            (cell.real_names, cell.unseen_fraction > 0): f"{cell.gzsl:.1f} ({cell.margin:+z.1f})"
            for cell in cells.itertuples()
        }
        rows.append([*map(str, shape), *(texts.get(key, "–") for key in columns.values())])
    return format_markdown_table(["classes", "labels", *columns], rows)


def _format_dataset_table(margins: pd.DataFrame) -> str:
    rows = [
        [
            str(name),
            *(f"{cells[method].mean():.1f}" for method in _METHODS),
            f"{(cells.margin < -TOLERANCE).sum()} of {len(cells)}",
            f"{cells.margin.min():+z.1f}",
        ]
        for name, cells in margins.groupby("dataset")
    ]
    header = ["data", "gzsl", "zero-shot", "probe", "cells over 2 points below", "worst margin"]
    return format_markdown_table(header, rows)


def _format_coverage_table(results: pd.DataFrame) -> str:
    with_unseen = results.dropna(subset="H")
    groups = {
        "real names": with_unseen[with_unseen.real_names],
        "codes": with_unseen[~with_unseen.real_names],
        "all": with_unseen,
    }
    rows = []
    for title, tasks in groups.items():
        estimated = tasks.dropna(subset="estimate_H")
        is_covered = estimated.H.round(2).between(
            estimated.estimate_H_low, estimated.estimate_H_high
        )
        rows.append(
            [
                title,
                f"{len(estimated)} of {len(tasks)}",
                f"{is_covered.sum()} ({is_covered.mean():.0%})",
                f"{(estimated.estimate_H_high - estimated.estimate_H_low).mean():.1f}",
                f"{(estimated.estimate_H - estimated.H).mean():+.1f}",
            ]
        )
    return format_markdown_table(
        ["tasks", "with an estimate", "covered", "mean width", "bias"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--draws", type=int, default=3, help="for each cell and dataset")
    parser.add_argument(
        "--trained",
        action="store_true",
        help="score only the cells of all classes, with trained networks, and print the tables",
    )
    args = parser.parse_args()
    cells = [cell for cell in list_cells() if cell.class_count == "all" or not args.trained]
    params = load_params(changes={} if args.trained else UNTRAINED)
    results = score_grid(read_feature_sets(args.directory), cells, args.draws, params, job_count=-1)
    margins = compute_margins(results)
    tables = {
        "grid.cells": _format_cell_table(margins),
        "grid.datasets": _format_dataset_table(compute_margins(results, ["dataset"])),
        "grid.coverage": _format_coverage_table(results),
    }
    if args.trained:
        print(*tables.values(), sep="\n")
    else:
        inline_values = {
            "grid.draw_count": str(args.draws),
            "grid.worst_margin": f"{margins.margin.min():+z.1f}",
        }
        update_page(ACCURACY_PAGE, tables | inline_values)
    failed_cells = margins[margins.margin < -TOLERANCE]
    if not failed_cells.empty:
        sys.exit(f"cells over {TOLERANCE} points below the better peer:\n{failed_cells}")


if __name__ == "__main__":
    main()

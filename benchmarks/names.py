"""Update "From class names" in docs/accuracy.md: python -m benchmarks.names DIRECTORY

DIRECTORY holds the datasets flowers102, birds2010, pets, eurosat and signs, and the Flowers split
of Zhou et al. in publishers/coop.
"""

from pathlib import Path
from statistics import mean

from benchmarks import base_to_new, variations
from benchmarks.pages import ACCURACY_PAGE, update_page
from benchmarks.projects import (
    FIXED_SPLIT_DATASETS,
    RANDOM_SPLIT_DATASETS,
    Overrides,
    make_name_only_overrides,
    parse_data_directory,
)
from benchmarks.runs import Extracted, Result, extract, score
from gzsl.report.comparison import format_mean_and_std
from gzsl.report.markup import format_markdown_table

_SEEDS = range(5)
_DATA_SEEDS = range(3)


def _score_splits(splits: list[Extracted]) -> list[Result]:
    """Score a single split with each of `_SEEDS`, or several splits with seed 0."""
    seeds = _SEEDS if len(splits) == 1 else [0]
    return [score(split.kept, {}, seed) for split in splits for seed in seeds]


def _compute_error_ratio(results: list[Result]) -> float:
    """Return `(100 - H) / (100 - zero-shot H)`, with each H averaged over `results`."""
    model_h = mean(result["H"] for result in results)
    zero_shot_h = mean(result["zero_shot"]["H"] for result in results)
    return float((100 - model_h) / (100 - zero_shot_h))


def _format_headline_table(results_by_dataset: dict[str, list[Result]]) -> str:
    rows = []
    for title, results in results_by_dataset.items():
        row = [title]
        for baseline in ("zero_shot", "baseline"):
            row.append(format_mean_and_std([result[baseline]["H"] for result in results]))
        for metric in ("H", "U", "S", "ece"):
            row.append(format_mean_and_std([result[metric] for result in results]))
        rows.append([*row, f"{_compute_error_ratio(results):.2f}"])
    header = ["data", "zero-shot H", "Gaussian H", "H", "U", "S"]
    return format_markdown_table([*header, "calibration error", "error ratio"], rows)


def _build_ablation_table(datasets: dict[str, Extracted]) -> str:
    rows = []
    for title, extracted in datasets.items():
        three_shot = score(variations.limit_training_images(extracted.pretrained, 3), {}, 0)
        results = (
            score(extracted.kept, {}, 0),
            score(extracted.kept, {"hybrid.steps": 0}, 0),
            score(extracted.pretrained, {}, 0),
            three_shot,
            three_shot["zero_shot"],
        )
        cells = [f"{result['H']:.1f}" for result in results]
        rows.append([title, extracted.record["kept"], *cells])
    columns = ["default", "untrained networks", "untuned", "3 images a class", "zero-shot"]
    return format_markdown_table(["data", "weights kept", *columns], rows)


def _build_shuffled_names_table(datasets: dict[str, Extracted]) -> str:
    rows = []
    for title, extracted in datasets.items():
        table_only = score(variations.remove_language_model(extracted.kept), {}, 0)
        shuffled = score(variations.shuffle_names(extracted.kept), {}, 0)
        rows.append([title, f"{table_only['H']:.1f}", f"{shuffled['H']:.1f}"])
    return format_markdown_table(["data", "table alone", "table and shuffled names"], rows)


def _score_base_to_new(data_directory: Path, overrides: Overrides) -> tuple[list[str], list[str]]:
    """Return the formatted scores of zero-shot and of gzsl, each with one cell for a dataset."""
    zero_shot_cells = []
    model_cells = []
    for name in base_to_new.PROMPTS:
        extracted = extract({**base_to_new.prepare_dataset(data_directory, name), **overrides})
        zero_shot_score, model_score = score(extracted.kept, {}, 0)["base_to_new"]
        zero_shot_cells.append(f"{zero_shot_score:.1f}")
        model_cells.append(f"{model_score:.1f}")
    return zero_shot_cells, model_cells


def _build_base_to_new_table(data_directory: Path) -> str:
    zero_shot_cells, fixed_prompt_cells = _score_base_to_new(data_directory, {})
    _, auto_prompt_cells = _score_base_to_new(data_directory, {"language.prompt": "auto"})
    rows = [
        *base_to_new.PUBLISHED_ROWS,
        ["CLIP, zero-shot, measured here", *zero_shot_cells],
        ["gzsl", *fixed_prompt_cells],
        ["gzsl, with prompts of its own choice", *auto_prompt_cells],
    ]
    return format_markdown_table(["method", "flowers", "eurosat"], rows)


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    splits_by_dataset = {}
    for name in RANDOM_SPLIT_DATASETS:
        splits_by_dataset[name] = [
            extract({"data.path": str(data_directory / name), "data.seed": seed})
            for seed in _DATA_SEEDS
        ]
    datasets_with_table = {}
    for title, name in FIXED_SPLIT_DATASETS.items():
        dataset = data_directory / name
        splits_by_dataset[title] = [extract(make_name_only_overrides(dataset))]
        datasets_with_table[f"{title}, names and table"] = extract({"data.path": str(dataset)})

    name_results = {title: _score_splits(splits) for title, splits in splits_by_dataset.items()}
    table_results = {title: _score_splits([split]) for title, split in datasets_with_table.items()}
    mean_error_ratio = mean(map(_compute_error_ratio, name_results.values()))
    # Eurosat has fewer than 12 seen classes, so it has no trained networks to ablate.
    first_splits = {
        title: splits[0] for title, splits in splits_by_dataset.items() if title != "eurosat"
    }
    fragments = {
        "names.headline": _format_headline_table(name_results | table_results),
        "names.mean_error_ratio": f"{mean_error_ratio:.2f}",
        "names.ablations": _build_ablation_table(first_splits),
        "names.shuffled_names": _build_shuffled_names_table(datasets_with_table),
        "names.base_to_new": _build_base_to_new_table(data_directory),
    }
    update_page(ACCURACY_PAGE, fragments)


if __name__ == "__main__":
    main()

"""Update "Without a language model" in docs/accuracy.md: python -m benchmarks.attributes DIRECTORY

DIRECTORY holds the datasets flowers102 and birds2010.
"""

from collections.abc import Sequence
from statistics import mean

from benchmarks import variations
from benchmarks.pages import ACCURACY_PAGE, update_page
from benchmarks.projects import (
    CACHE_DIRECTORY,
    DEIT_BACKBONE,
    FROZEN_BACKBONE,
    NO_LANGUAGE_MODEL,
    Overrides,
    parse_data_directory,
)
from benchmarks.runs import Extracted, Features, Result, extract, score
from gzsl.metrics.accuracy import METRIC_NAMES
from gzsl.report.comparison import format_mean_and_std
from gzsl.report.markup import format_markdown_table

_SEEDS = (0, 1, 2)
_METHOD_OVERRIDES: dict[str, Overrides] = {
    "contrastive (default)": {},
    "basic": {"hybrid.method": "basic"},
    "generation": {"hybrid.method": "generation"},
    "embedding": {"hybrid.method": "embedding"},
}
_TERM_OVERRIDES: dict[str, Overrides] = {
    "neither": {"hybrid.steps": 0},
    "adversarial": {"hybrid.method": "generation"},
    "contrastive": {"hybrid.adversary": "none"},
    "both (default)": {},
}
_PUBLISHED_METRICS = ("U", "S", "H", "zsl")
# On Flowers-102. docs/accuracy.md names the source.
_PUBLISHED_ROWS = [
    ["f-CLSWGAN", "59.0", "73.8", "65.6", "67.2"],
    ["TF-VAEGAN", "62.5", "84.1", "71.7", "70.8"],
    ["TF-VAEGAN, fine-tuned", "63.8", "92.5", "79.4", "74.7"],
    ["SDGZSL, fine-tuned", "73.2", "88.7", "80.2", "76.6"],
    ["SDGZSL, fine-tuned, on E-PGN's variant of the data", "86.1", "89.1", "87.8", "86.9"],
]
_CHECKPOINTS = ("pretrained", "lowres", "enlarged", "highres", "half", "quarter", "mean")


def _score_seeds(data: Features, overrides: Overrides, add_later: bool = False) -> list[Result]:
    return [score(data, overrides, seed, add_later) for seed in _SEEDS]


def _format_cells(results: list[Result], keys: Sequence[str] = METRIC_NAMES) -> list[str]:
    """Return the mean and standard deviation of each of `keys` over `results`."""
    return [format_mean_and_std([result.get(key) for result in results]) for key in keys]


def _build_summary_table(datasets: dict[str, Features], seeds: Sequence[int]) -> str:
    rows = []
    for title, data in datasets.items():
        results = [score(data, {}, seed) for seed in seeds]
        # The Gaussian baseline is deterministic, so one seed suffices.
        baseline_cells = _format_cells([results[0]["baseline"]], ["H"])
        calibration_cells = _format_cells(results, ["best", "ece"])
        rows.append([title, *_format_cells(results, ["H"]), *baseline_cells, *calibration_cells])
    header = ["data", "H", "Gaussian H", "H at best offset", "calibration error"]
    return format_markdown_table(header, rows)


def _build_published_table(deit_features: Features, default_features: Features) -> str:
    datasets = {"gzsl, DeiT-Ti": deit_features, "gzsl, DINOv2-S (default)": default_features}
    rows = [
        [title, *_format_cells(_score_seeds(data, {}), _PUBLISHED_METRICS)]
        for title, data in datasets.items()
    ]
    return format_markdown_table(["method", *_PUBLISHED_METRICS], _PUBLISHED_ROWS + rows)


def _build_method_table(title: str, data: Features) -> str:
    rows = [
        [method, *_format_cells([score(data, overrides, _SEEDS[0])])]
        for method, overrides in _METHOD_OVERRIDES.items()
    ]
    baseline = score(data, {}, _SEEDS[0])["baseline"]
    rows.append(["Gaussian baseline", *_format_cells([baseline])])
    return format_markdown_table([title, *METRIC_NAMES], rows)


def _build_term_table(datasets: dict[str, Features]) -> str:
    rows = []
    for terms, overrides in _TERM_OVERRIDES.items():
        row = [terms]
        for data in datasets.values():
            results = _score_seeds(data, overrides)
            validation_h = mean(result["folds"] for result in results)
            test_h = mean(result["H"] for result in results)
            row.append(f"{validation_h:.1f} / {test_h:.1f}")
        rows.append(row)
    return format_markdown_table(["trained terms", *datasets], rows)


def _build_tuning_table(extractions: dict[str, Extracted]) -> str:
    rows = []
    for title, extracted in extractions.items():
        validation_cells = _format_cells([extracted.record["H"]], _CHECKPOINTS)
        row = [title, *validation_cells, extracted.record["kept"]]
        for data in (extracted.pretrained, extracted.kept):
            row += _format_cells(_score_seeds(data, {}), ["H"])
        rows.append(row)
    header = ["data", *_CHECKPOINTS, "kept", "test H, pretrained", "test H, kept"]
    return format_markdown_table(header, rows)


def _build_harder_cases_table(birds: Features, bird_overrides: Overrides) -> str:
    datasets = dict(variations.generate_harder_cases(birds))
    table_path = CACHE_DIRECTORY / "generated.csv"
    variations.write_sentence_table(birds.classes, table_path)
    overrides = {**bird_overrides, **FROZEN_BACKBONE, "data.classes": str(table_path)}
    datasets["generated sentences"] = extract(overrides).kept
    return _build_summary_table(datasets, _SEEDS[:1])


def _build_added_classes_table(birds: Features) -> str:
    rows = [
        ["from the start", *_format_cells(_score_seeds(birds, {}))],
        ["added afterwards", *_format_cells(_score_seeds(birds, {}, add_later=True))],
    ]
    return format_markdown_table(["unseen birds", *METRIC_NAMES], rows)


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    flower_overrides = NO_LANGUAGE_MODEL | {"data.path": str(data_directory / "flowers102")}
    bird_overrides = NO_LANGUAGE_MODEL | {"data.path": str(data_directory / "birds2010")}
    sentence_table = data_directory / "birds2010/classes_sentences.csv"
    extractions = {
        "flowers": extract(flower_overrides),
        "birds, attributes": extract(bird_overrides),
        "birds, sentences": extract(bird_overrides | {"data.classes": str(sentence_table)}),
        "letters": extract({}),
    }
    deit = extract(flower_overrides | DEIT_BACKBONE)
    birds = extractions["birds, attributes"]
    datasets = {title: extracted.kept for title, extracted in extractions.items()}
    method_tables = [_build_method_table(title, data) for title, data in datasets.items()]
    fragments = {
        "attributes.headline": _build_summary_table(datasets, _SEEDS),
        "attributes.published": _build_published_table(deit.kept, datasets["flowers"]),
        "attributes.methods": "\n".join(method_tables),
        "attributes.terms": _build_term_table(datasets),
        "attributes.tuning": _build_tuning_table(extractions | {"flowers, DeiT-Ti": deit}),
        "attributes.harder_cases": _build_harder_cases_table(birds.pretrained, bird_overrides),
        "attributes.added_classes": _build_added_classes_table(birds.kept),
    }
    update_page(ACCURACY_PAGE, fragments)


if __name__ == "__main__":
    main()

"""Compare gzsl's speed with its peers': python -m benchmarks.speed DIRECTORY [ROW...]

DIRECTORY holds the datasets flowers102, birds2010 and pets. The output is a Markdown table with
the rows of "Beside the peers" in docs/speed.md.
"""

import argparse
import shutil
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
import torch
from PIL import Image, ImageOps

from benchmarks.measuring import Command, Measurement, measure_command, measure_interleaved
from benchmarks.peers import ENCODER_TITLES, ENGINES, TRAIN_BATCH_SIZE, TRAIN_STEP_COUNT
from benchmarks.projects import (
    CACHE_DIRECTORY,
    DEIT_BACKBONE,
    FROZEN_BACKBONE,
    NO_LANGUAGE_MODEL,
    copy_sample_images,
    make_name_only_overrides,
    prepare_project,
    reproduce_stage,
)
from benchmarks.workloads import count_hybrid_iteration_flops
from gzsl.datasets.backbone_files import RECORD_FILE
from gzsl.io.files import read_json
from gzsl.io.parquet import read_matrix
from gzsl.pipeline.base import paths
from gzsl.report.markup import format_markdown_table
from gzsl.runtime.device import Runtime

_EXTRACTION_IMAGE_COUNT = 120
_PREDICTION_IMAGE_COUNT = 1500
_MIN_MEAN_COSINE = 0.995  # between an engine's features and those in fp32
_H_TOLERANCE = 0.5  # a schedule within this many points of ours counts as equally accurate
# The published recipe gets more steps until it reaches this H or takes this multiple of our time.
_TARGET_H = 75
_MAX_TIME_RATIO = 20
_OPEN_CLIP_TITLE = "open_clip's stock loop, fp32"


@dataclass(frozen=True)
class _Comparison:
    """The measurements of gzsl and of a peer on one workload."""

    workload: str
    peer_name: str
    ours: Measurement
    peer: Measurement
    flops: float | None = None  # of the workload's matrix products

    def format_cells(self) -> list[str]:
        utilization = ""
        if self.flops:
            utilization = f"{self.flops / self.ours.seconds / _measure_peak_flops():.0%}"
        return [
            self.workload,
            self.peer_name,
            _format_time(self.ours),
            _format_time(self.peer),
            f"{self.peer.seconds / self.ours.seconds:.3g}×",
            f"{self.ours.gigabytes:.1f} / {self.peer.gigabytes:.1f}",
            utilization,
        ]


def _format_time(measurement: Measurement) -> str:
    seconds = measurement.seconds
    text = f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
    if measurement.validation_h is not None:
        text += f" (H {measurement.validation_h:.1f})"
    return text


@cache
def _measure_peak_flops() -> float:
    """Return the FLOP/s of a large matrix product, in the training precision of this machine."""
    size = 2048
    matrix = torch.randn(size, size).to(Runtime.from_settings().dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=30))


def _count_forward_flops(image_size: int) -> int:
    """Return the FLOPs of all matrix products in ViT-S/14's forward pass on one image."""
    patch_size = 14
    width = 384
    block_count = 12
    token_count = (image_size // patch_size) ** 2 + 1
    block_flops = 24 * token_count * width**2 + 4 * token_count**2 * width
    patch_embedding_flops = 2 * token_count * 3 * patch_size**2 * width
    return block_count * block_flops + patch_embedding_flops


def _build_gzsl_command(workload: str, *arguments: object) -> Command:
    return [sys.executable, "-m", "benchmarks.workloads", workload, *arguments]


def _build_peer_command(workload: str, *arguments: object) -> Command:
    return [sys.executable, "-m", "benchmarks.peers", workload, *arguments]


def _build_engine_command(workload: str, *arguments: object) -> Command:
    """Return a peer's command that can import the packages that `make bench` installs."""
    python_path = CACHE_DIRECTORY / "peers"
    return ["env", f"PYTHONPATH={python_path}", *_build_peer_command(workload, *arguments)]


def _compute_mean_cosine(path: Path, reference_path: Path) -> float:
    """Return the mean cosine similarity between the rows of two Parquet feature files."""
    features = torch.from_numpy(read_matrix([path], "features"))
    reference_features = torch.from_numpy(read_matrix([reference_path], "features"))
    return float(torch.cosine_similarity(features, reference_features).mean())


def _select_fastest_engine(
    encoder_name: str, image_directory: Path, reference_path: Path, temp_directory: Path
) -> tuple[str, Command]:
    """Return the title and command of the fastest engine that reaches `_MIN_MEAN_COSINE`."""
    measure_command(_build_engine_command("export", encoder_name, image_directory, temp_directory))
    output_path = temp_directory / "engine.parquet"
    candidates = []
    for engine, (workload, model_file) in ENGINES.items():
        command = _build_engine_command(
            workload, encoder_name, image_directory, output_path, temp_directory / model_file
        )
        seconds = measure_command(command).seconds
        cosine = _compute_mean_cosine(output_path, reference_path)
        title = f"{engine}, cosine {cosine:.4f}"
        print(f"{ENCODER_TITLES[encoder_name]}, {title}: {seconds:.1f} s", file=sys.stderr)
        if cosine >= _MIN_MEAN_COSINE:
            candidates.append((seconds, title, command))
    _, title, command = min(candidates)
    return title, command


def _compare_extraction(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Compare each encoder with the fastest accurate engine and with the stock loop."""
    images = copy_sample_images(data_directory, temp_directory / "images", _EXTRACTION_IMAGE_COUNT)
    output_path = temp_directory / "auto.parquet"
    fp32_path = temp_directory / "fp32.parquet"
    stock_path = temp_directory / "stock.parquet"
    for encoder_name, encoder_title in ENCODER_TITLES.items():
        measure_command(_build_gzsl_command("extraction", encoder_name, images, fp32_path, "fp32"))
        stock = measure_command(_build_peer_command("torch", encoder_name, images, stock_path))
        engine_title, engine_command = _select_fastest_engine(
            encoder_name, images, stock_path, temp_directory
        )
        gzsl_command = _build_gzsl_command("extraction", encoder_name, images, output_path)
        ours, engine = measure_interleaved([gzsl_command, engine_command], round_count=2)
        cosine = _compute_mean_cosine(output_path, fp32_path)
        workload = f"extraction, {encoder_title}, cosine {cosine:.4f}"
        yield _Comparison(workload, engine_title, ours, engine)
        yield _Comparison("the same", "stock loop, fp32", ours, stock)


def _compare_first_run(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Time flowers by name with an empty cache, then with 1% more images and the same backbone."""
    dataset = shutil.copytree(data_directory / "flowers102", temp_directory / "flowers102")
    overrides = make_name_only_overrides(dataset)
    project = prepare_project(temp_directory / "project", overrides)
    first_run = measure_command(["dvc", "repro"], project)
    peer = measure_command(_build_peer_command("zero_shot", dataset / "images", dataset / "images"))
    yield _Comparison("a first `dvc repro`, flowers by name", _OPEN_CLIP_TITLE, first_run, peer)

    _add_mirrored_images(dataset, fraction=0.01)
    shutil.copytree(project / paths.HIGHRES, project / "kept")
    prepare_project(project, {**overrides, "backbone.keep": "kept"})
    rerun = measure_command(["dvc", "repro"], project)
    yield _Comparison("a rerun with 1% more images", "our first run", rerun, first_run)


def _add_mirrored_images(dataset: Path, fraction: float) -> None:
    """Grow `dataset` by `fraction` with mirrored copies of random training images."""
    split_path = dataset / "split.csv"
    table = pd.read_csv(split_path)
    originals = table[table.split == "train"].sample(round(fraction * len(table)), random_state=0)
    for path in originals.path:
        ImageOps.mirror(Image.open(dataset / path)).save(dataset / f"{path}.jpg")
    mirrored = originals.assign(path=originals.path + ".jpg")
    pd.concat([table, mirrored]).to_csv(split_path, index=False)


def _compare_discarded_tuning(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Time the overhead of the tuning trial on a small dataset, where its share is largest."""
    overrides = {"data.path": str(data_directory / "pets")}
    default_project = prepare_project(temp_directory / "default", overrides)
    frozen_project = prepare_project(temp_directory / "frozen", overrides | FROZEN_BACKBONE)
    default_run = measure_command(["dvc", "repro"], default_project)
    frozen_run = measure_command(["dvc", "repro"], frozen_project)
    kept_weights = read_json(default_project / paths.HIGHRES / RECORD_FILE)["kept"]
    workload = f"a run on pets; weights kept: {kept_weights}"
    yield _Comparison(workload, "the same with both `epochs` at 0", default_run, frozen_run)


def _compare_prediction(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Compare whole `gzsl predict` processes with open_clip's zero-shot classification."""
    dataset = data_directory / "flowers102"
    model_directory = reproduce_stage(make_name_only_overrides(dataset), "release") / paths.MODEL
    images = copy_sample_images(data_directory, temp_directory / "images", _PREDICTION_IMAGE_COUNT)
    cases = (
        (f"{_PREDICTION_IMAGE_COUNT:,} images", images, _OPEN_CLIP_TITLE, 1),
        ("one image, cold", min(images.iterdir()), "a minimal open_clip script", 3),
    )
    for title, source, peer_name, round_count in cases:
        gzsl_command: Command = ["gzsl", "predict", model_directory, source]
        peer_command = _build_peer_command("zero_shot", source, dataset / "images")
        ours, peer = measure_interleaved([gzsl_command, peer_command], round_count)
        yield _Comparison(f"`gzsl predict`, {title}", peer_name, ours, peer)


def _compare_training(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Compare the backbone's training steps with timm's, at two image sizes."""
    for image_size in (112, 224):
        gzsl_command = _build_gzsl_command("training", image_size)
        peer_command = _build_peer_command("training", image_size, Runtime.from_settings().dtype)
        ours, peer = measure_interleaved([gzsl_command, peer_command], round_count=2)
        # The backward pass costs twice the forward pass.
        flops = 3 * TRAIN_STEP_COUNT * TRAIN_BATCH_SIZE * _count_forward_flops(image_size)
        workload = f"{TRAIN_STEP_COUNT} training steps at {image_size} px"
        yield _Comparison(workload, "timm, same precision", ours, peer, flops)


def _compare_resolutions(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Compare the default schedule with the shortest equally accurate high-resolution one."""
    overrides = NO_LANGUAGE_MODEL | DEIT_BACKBONE | {"data.path": str(data_directory / "birds2010")}
    project = reproduce_stage(overrides, "extract@pretrained")
    ours = measure_command(_build_gzsl_command("tuning", project))
    for epoch_count in (1, 2, 4):
        peer = measure_command(_build_gzsl_command("tuning", project, epoch_count))
        if (peer.validation_h or 0) >= (ours.validation_h or 0) - _H_TOLERANCE:
            break
    peer_name = f"high throughout, epochs: {epoch_count}"
    yield _Comparison("low then high resolution", peer_name, ours, peer)


def _compare_iteration(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Compare the restructured losses with their direct transcription."""
    gzsl_command = _build_gzsl_command("iteration", "restructured")
    peer_command = _build_gzsl_command("iteration", "transcription")
    ours, peer = measure_interleaved([gzsl_command, peer_command], round_count=2)
    workload = "one hybrid iteration, authors' sizes"
    yield _Comparison(workload, "direct transcription", ours, peer, count_hybrid_iteration_flops())


def _compare_fitting(data_directory: Path, temp_directory: Path) -> Iterator[_Comparison]:
    """Compare the default fit with the published recipe, from features to a final model."""
    overrides = NO_LANGUAGE_MODEL | {"data.path": str(data_directory / "birds2010")}
    project = reproduce_stage(overrides, "extract@pretrained")
    ours = measure_command(_build_gzsl_command("fitting", project))
    for step_count in (25, 100, 400, 1600, 6400):
        peer = measure_command(_build_gzsl_command("fitting", project, step_count))
        if (peer.validation_h or 0) >= _TARGET_H or peer.seconds > _MAX_TIME_RATIO * ours.seconds:
            break
    peer_name = f"published recipe, {step_count} steps"
    yield _Comparison("features to a final model", peer_name, ours, peer)


# Each takes the data directory and an empty temporary directory.
_BENCHMARKS: dict[str, Callable[[Path, Path], Iterator[_Comparison]]] = {
    "extraction": _compare_extraction,
    "first_run": _compare_first_run,
    "discarded": _compare_discarded_tuning,
    "prediction": _compare_prediction,
    "training": _compare_training,
    "resolution": _compare_resolutions,
    "iteration": _compare_iteration,
    "fitting": _compare_fitting,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("rows", nargs="*", choices=list(_BENCHMARKS), help="default: all")
    args = parser.parse_args()
    print(
        f"Matrix peak: {_measure_peak_flops() / 1e9:.0f} GFLOP/s "
        f"in {Runtime.from_settings().dtype}\n"
    )
    rows = []
    for name in args.rows or _BENCHMARKS:
        with tempfile.TemporaryDirectory() as temp_name:
            comparisons = _BENCHMARKS[name](args.directory.resolve(), Path(temp_name))
            rows += [comparison.format_cells() for comparison in comparisons]
    header = ["work", "peer", "ours", "theirs", "ratio", "GB, ours / theirs", "of peak"]
    print(format_markdown_table(header, rows))


if __name__ == "__main__":
    main()

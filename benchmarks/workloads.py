"""gzsl's workloads for benchmarks.speed: python -m benchmarks.workloads WORKLOAD ARGUMENT...

The published recipe and the direct transcription also run here, since they use gzsl's code. All
arguments are strings.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, override

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import dispatch_workload, print_timing, time_workload
from benchmarks.peers import (
    BACKBONE_MODEL,
    IMAGE_SIZE,
    LANGUAGE_MODEL,
    TRAIN_BATCH_SIZE,
    TRAIN_STEP_COUNT,
    time_extraction,
)
from benchmarks.transcription import Transcription
from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.task import Task
from gzsl.config.params import load_params
from gzsl.datasets.backbone_files import BACKBONE, RECORD_FILE
from gzsl.datasets.schema import Classes, Images
from gzsl.datasets.shards import read_samples
from gzsl.encoders.base import Encoder
from gzsl.encoders.extractor import Extractor
from gzsl.encoders.open_clip_encoder import OpenClipEncoder
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.finetune.train_step import TrainStep
from gzsl.finetune.tuner import Tuner
from gzsl.hybrid.trainer import Trainer, init_hybrid
from gzsl.io.discovery import walk_files
from gzsl.io.files import read_json
from gzsl.io.language_files import LanguageFiles
from gzsl.model.training import train_model
from gzsl.model_selection.folds import Problem
from gzsl.pipeline.base import paths
from gzsl.runtime.device import Runtime
from gzsl.runtime.threads import open_thread_pool
from gzsl.runtime.training_loop import Curve

_PUBLISHED_RECIPE = {
    "hybrid.anchor": "none",
    "hybrid.adversary": "wasserstein",
    "hybrid.critic_steps": 5,
    "hybrid.hidden": 4096,
    "hybrid.comparator_hidden": 2048,
    "hybrid.rate": 1e-4,
    "hybrid.temperature": 0.1,
    "hybrid.batch_size": 256,
    "hybrid.folds": 1,
    "train_classifier.steps": 1000,
    "train_classifier.rate": 1e-3,
}


def extract_features(
    encoder_name: str, image_directory: str, output_path: str, precision: str = "auto"
) -> None:
    """Time extraction by the pretrained `backbone` or `language` encoder, to a Parquet file."""
    runtime = Runtime.from_settings(load_params(changes={"runtime.precision": precision}).runtime)
    encoder: Encoder
    if encoder_name == BACKBONE:
        encoder = TimmEncoder.from_pretrained(BACKBONE_MODEL).with_size(IMAGE_SIZE)
    else:
        encoder = OpenClipEncoder.from_pretrained(LanguageFiles.find(LANGUAGE_MODEL))
    extractor = Extractor([encoder], runtime, full_batches=True)
    time_extraction(lambda: [extractor(list(walk_files(Path(image_directory))))], output_path)


def time_training_steps(image_size: str) -> None:
    """Time the backbone's training steps on random pixels, after one warm-up step."""
    size = int(image_size)
    backbone = TimmEncoder.from_pretrained(BACKBONE_MODEL).with_size(size)
    head = torch.nn.Linear(backbone.width, TRAIN_BATCH_SIZE)
    train_step = TrainStep(backbone, head, load_params().train_lowres, Runtime.from_settings())
    pixels = torch.randint(256, (TRAIN_BATCH_SIZE, size, size, 3), dtype=torch.uint8)
    labels = torch.arange(TRAIN_BATCH_SIZE)
    with open_thread_pool(train_step.streams) as pool:

        def run_steps(step_count: int) -> None:
            for _ in range(step_count):
                train_step.step(pixels, labels, TRAIN_BATCH_SIZE, pool)

        time_workload(partial(run_steps, TRAIN_STEP_COUNT), warm_up=partial(run_steps, 1))


def _create_published_trainer(use_transcription: bool) -> Trainer:
    """Return a trainer of the published recipe, on random data of the authors' Flowers sizes."""
    class_count = 82
    rows = torch.arange(10 * class_count)
    features = torch.rand(len(rows), 2048)
    descriptors = torch.randn(class_count, 1024)
    is_unseen = torch.zeros(class_count, dtype=torch.bool)
    task = Task(features, rows % class_count, rows, descriptors, is_unseen)
    precision = "fp32" if use_transcription else "auto"
    params = load_params(changes=_PUBLISHED_RECIPE | {"runtime.precision": precision})
    model = init_hybrid(task, GaussianHyperparameters(), params.hybrid)
    trainer = Trainer(model, task, params.hybrid, Runtime.from_settings(params.runtime))
    if use_transcription:
        trainer.objective.__class__ = Transcription
    return trainer


def time_hybrid_iteration(implementation: str) -> None:
    """Time one hybrid iteration. `implementation` is `restructured` or `transcription`."""
    trainer = _create_published_trainer(use_transcription=implementation == "transcription")
    time_workload(trainer.step, warm_up=trainer.step)


def count_hybrid_iteration_flops() -> int:
    """Return the floating-point operations of one iteration with the restructured losses."""
    trainer = _create_published_trainer(use_transcription=False)
    with FlopCounterMode(display=False) as counter:
        trainer.step()
    return counter.get_total_flops()


class _TimedTuner(Tuner):
    """A tuner that accumulates the time of its training loops."""

    training_seconds = 0.0

    @override
    def _trial(self, *arguments: Any) -> None:
        """Skip the tuning trial, since the benchmark compares two complete schedules."""

    @override
    def _train(self, *arguments: Any) -> Curve:
        start_time = time.perf_counter()
        curve = super()._train(*arguments)
        self.training_seconds += time.perf_counter() - start_time
        return curve


def time_tuning(project_directory: str, highres_epochs: str = "") -> None:
    """Time both tuning stages, or one stage of `highres_epochs` at the high resolution if given."""
    project = Path(project_directory)
    overrides = {}
    if highres_epochs:
        overrides = {"train_lowres.size": IMAGE_SIZE, "train_lowres.epochs": highres_epochs}
    params = load_params(project / "params.yaml", overrides)
    images = Images.read(project / paths.IMAGES)
    classes = Classes.read(project / paths.CLASSES)
    feature_directory = project / paths.PRETRAINED_FEATURES
    with tempfile.TemporaryDirectory() as temp_name:
        lowres_directory = Path(temp_name)
        tuner = _TimedTuner(
            images,
            classes,
            feature_directory,
            params.backbone,
            Runtime.from_settings(),
            lowres_directory / "low",
        )
        tuner.train_low_resolution(params.train_lowres, None, lowres_directory)
        output_directory = lowres_directory
        if not highres_epochs:
            tuner.unfinished = lowres_directory / "high"
            output_directory = lowres_directory / "kept"
            output_directory.mkdir()
            tuner.train_high_resolution(params.finetune_highres, lowres_directory, output_directory)
        h_by_checkpoint = read_json(output_directory / RECORD_FILE)["H"]
    print_timing(tuner.training_seconds, h_by_checkpoint.get("highres", h_by_checkpoint["lowres"]))


def time_fitting(project_directory: str, published_steps: str = "") -> None:
    """Time the fit of a calibrated model on the project's pretrained features.

    With `published_steps`, use the published recipe with that many steps instead of the defaults.
    """
    project = Path(project_directory)
    overrides = _PUBLISHED_RECIPE | {"hybrid.steps": published_steps} if published_steps else {}
    params = load_params(changes=overrides)
    images = Images.read(project / paths.IMAGES)
    classes = Classes.read(project / paths.CLASSES)
    samples = read_samples(project / paths.PRETRAINED_FEATURES, images, classes)
    start_time = time.perf_counter()
    problem = Problem.from_samples(samples, classes, params.hybrid.folds)
    record = train_model({BACKBONE: problem}, params).record
    print_timing(time.perf_counter() - start_time, record["validation"]["H"])


if __name__ == "__main__":
    dispatch_workload(
        {
            "extraction": extract_features,
            "training": time_training_steps,
            "iteration": time_hybrid_iteration,
            "tuning": time_tuning,
            "fitting": time_fitting,
        }
    )

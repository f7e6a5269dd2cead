"""The two fine-tuning stages and their checkpoint directories, validated on withheld classes."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.config.backbone import BackboneSettings
from gzsl.config.tuning import TuningSettings
from gzsl.datasets.backbone_files import (
    BACKBONE,
    RECORD_FILE,
    USED_IMAGES_FILE,
    get_encoder_file_names,
)
from gzsl.datasets.schema import TEST, TRAIN, Classes, Images
from gzsl.encoders.base import Encoder
from gzsl.encoders.cache import FeatureCache
from gzsl.encoders.factory import load_encoder
from gzsl.encoders.resolution import choose_low_resolution, load_backbone
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.finetune.trainer import DescriptorHead, draw_batches, train_backbone
from gzsl.finetune.validation import FULL_SAMPLE_SIZE, TRIAL_SAMPLE_SIZE, BackboneValidator
from gzsl.finetune.weight_averaging import (
    PRETRAINED,
    average_encoders,
    compute_averaging_weights,
    is_trial_successful,
)
from gzsl.io.files import atomic_directory, read_json, write_curve, write_json
from gzsl.log import logger
from gzsl.metrics.accuracy import SeenUnseenMargins, compute_ausuc, compute_best_h
from gzsl.runtime import distributed
from gzsl.runtime.checkpoint import ResumeDir
from gzsl.runtime.device import Runtime, fork_seeded_rng
from gzsl.runtime.training_loop import Curve

_HEAD_FILE = "head.safetensors"
_TRIAL = "trial"
_TRIAL_STEPS = 20
# Candidates between the pretrained and the tuned weights, named by the tuned weights' fraction.
_INTERPOLATION_NAMES = ("half", "quarter")


@contextmanager
def write_checkpoint(output_directory: Path, curve_path: Path) -> Iterator[tuple[Path, Curve]]:
    """Yield a temporary directory and an empty curve for the caller to fill.

    On success they replace `output_directory` and `curve_path`. If left unfilled, they record that
    nothing was tuned. Only the main process's results are kept, as all have the same weights.
    """
    curve: Curve = []
    if not distributed.is_main_process():
        with TemporaryDirectory() as discarded_directory:
            yield Path(discarded_directory), curve
        return
    with atomic_directory(output_directory) as temp_directory:
        write_json(temp_directory / RECORD_FILE, {"H": {}})
        yield temp_directory, curve
    write_curve(curve_path, curve, ["step", "loss", "accuracy"])


def write_untuned_checkpoint(
    output_directory: Path, curve_path: Path, source_directory: Path | None = None
) -> None:
    """Write the outputs of a stage that does not train.

    The checkpoint is a copy of the one in `source_directory`, or has no weights if that is None.
    """
    with write_checkpoint(output_directory, curve_path) as (temp_directory, _):
        if source_directory is not None:
            for name in (RECORD_FILE, USED_IMAGES_FILE, *get_encoder_file_names(BACKBONE)):
                shutil.copyfile(source_directory / name, temp_directory / name)


class _CandidateSet:
    """Named backbones with their validation margins, starting with the pretrained backbone."""

    def __init__(self, validator: BackboneValidator, pretrained: Encoder) -> None:
        self._validator = validator
        self.encoders = {PRETRAINED: pretrained}
        self.margins = {PRETRAINED: validator.compute_pretrained_margins()}

    def add(self, name: str, encoder: Encoder) -> None:
        self.encoders[name] = encoder
        self.margins[name] = self._validator.compute_margins(name, encoder)

    def add_interpolations(self) -> None:
        """Average the best tuned candidate with the pretrained weights, while that improves H."""
        for name in _INTERPOLATION_NAMES:
            tuned_names = [other for other in self.margins if other != PRETRAINED]
            best_name = max(tuned_names, key=self._compute_h)
            endpoints = [self.encoders[best_name], self.encoders[PRETRAINED]]
            self.add(name, average_encoders(endpoints, [0.5, 0.5]))
            if self._compute_h(name) <= self._compute_h(best_name):
                break

    def _compute_h(self, name: str) -> float:
        return compute_best_h(self.margins[name])


class Tuner:
    """Runs either fine-tuning stage on the training images, with one fixed validation sample.

    Args:
        images: The image table with its split.
        classes: The class table.
        features_directory: The feature shards of the pretrained backbone.
        settings: The settings that both stages share.
        runtime: The device, precision and worker count.
        unfinished: The directory for intermediate results, from which an interrupted run resumes.
        cache: The feature cache, if enabled.
    """

    def __init__(
        self,
        images: Images,
        classes: Classes,
        features_directory: Path,
        settings: BackboneSettings,
        runtime: Runtime,
        unfinished: Path,
        cache: FeatureCache | None = None,
    ) -> None:
        if classes.descriptor.size:
            # Tuning on a table's descriptors gives the same weights with or without class names.
            classes = replace(classes, text={})
        self.unfinished = unfinished
        self._images = images
        self._settings = settings
        self._runtime = runtime
        self._build_validator = partial(
            BackboneValidator, images, classes, features_directory, runtime=runtime, cache=cache
        )
        self._validator = self._build_validator(FULL_SAMPLE_SIZE, work_directory=unfinished)
        train_rows = np.flatnonzero(images.split == TRAIN)
        self._train_paths = images.files(train_rows)
        class_indices = classes.index(images.label[train_rows])
        _, self._train_labels = np.unique(class_indices, return_inverse=True)

    def train_low_resolution(
        self, settings: TuningSettings, high_size: int | None, output_directory: Path
    ) -> Curve:
        """Train at the low resolution unless the trial fails, and return the training curve.

        `high_size` is `finetune_highres.size`, or None for automatic. The backbone, its head and
        the record are written to `output_directory`. The curve is empty if training was skipped.
        """
        pretrained = self._load_pretrained(high_size)
        backbone = pretrained.with_size(choose_low_resolution(pretrained, settings.size))
        head = self._build_head()
        trial = self._trial(backbone, settings, pretrained.spec.size)
        curve: Curve = []
        if self._should_train(trial):
            curve = self._train(backbone, head, settings, "train_lowres")
        scores = {}
        if curve:
            margins = self._validator.compute_margins("lowres", backbone)
            scores["lowres"] = _compute_rounded_h(margins)
        backbone.save(output_directory, BACKBONE)
        save_file(head.state_dict(), output_directory / _HEAD_FILE)
        record = {"H": scores, "low_size": backbone.spec.size, _TRIAL: trial}
        write_json(output_directory / RECORD_FILE, record)
        return curve

    def train_high_resolution(
        self, settings: TuningSettings, lowres_directory: Path, output_directory: Path
    ) -> Curve:
        """Fine-tune the checkpoint in `lowres_directory`, and return the training curve.

        The backbone written to `output_directory` is an average of the candidates that validate
        best, or the pretrained one; see `compute_averaging_weights`.
        """
        size = self._load_pretrained(settings.size).spec.size
        backbone = load_encoder(lowres_directory, BACKBONE).with_size(size)
        head = self._build_head()
        head.load_state_dict(load_file(lowres_directory / _HEAD_FILE))
        record = read_json(lowres_directory / RECORD_FILE)
        was_tuned_at_low_resolution = backbone.spec.tuned
        curve: Curve = []
        if self._should_train(record.get(_TRIAL)):
            curve = self._train(backbone, head, settings, "finetune_highres")

        # The other candidates are loaded only now, because training needs the memory.
        candidates = _CandidateSet(self._validator, self._load_pretrained(size))
        if was_tuned_at_low_resolution:
            candidates.add("enlarged", load_encoder(lowres_directory, BACKBONE).with_size(size))
        if curve:
            candidates.add("highres", backbone)
        if backbone.spec.tuned:
            candidates.add_interpolations()
        selected_name, averaging_weights = self._select_candidate(candidates)

        scores = {name: _compute_rounded_h(margins) for name, margins in candidates.margins.items()}
        scores = {PRETRAINED: scores[PRETRAINED]} | record["H"] | scores  # in order of training
        if self._has_enough_data():
            summary = ", ".join(f"{name} {score:.1f}" for name, score in scores.items())
            logger.info(f"validation H: {summary}; keeping {selected_name}")
        else:
            scores = {}
            logger.warning(
                "too few classes or validation images to validate fine-tuning; "
                "keeping the pretrained weights"
            )
        candidates.encoders[selected_name].save(output_directory, BACKBONE)
        self._images.select_rows(self._images.split != TEST).write(
            output_directory / USED_IMAGES_FILE
        )
        record |= {
            "H": scores,
            "high_size": backbone.spec.size,
            "kept": selected_name,
            "shares": averaging_weights,
        }
        write_json(output_directory / RECORD_FILE, record)
        return curve

    def _select_candidate(self, candidates: _CandidateSet) -> tuple[str, dict[str, float]]:
        """Return the name of the candidate to keep, and the averaging weights that produce it.

        If several candidates have a positive weight, their average is added as 'mean'.
        """
        labels = self._validator.pretrained_fold.labels.numpy()
        weights = compute_averaging_weights(candidates.margins, labels, self._settings.min_gain)
        if len(weights) == 1:
            return next(iter(weights)), weights
        encoders = [candidates.encoders[name] for name in weights]
        candidates.add("mean", average_encoders(encoders, list(weights.values())))
        return "mean", weights

    def _has_enough_data(self) -> bool:
        """Return whether there are 2 training classes, and validation images of at least one."""
        fold = self._validator.pretrained_fold
        has_seen_validation_images = not fold.task.unseen[fold.labels].all()
        return bool(self._train_labels.any() and has_seen_validation_images)

    def _should_train(self, trial: dict[str, Any] | None) -> bool:
        return self._has_enough_data() and (trial is None or bool(trial["pays"]))

    def _load_pretrained(self, size: int | None) -> TimmEncoder:
        return load_backbone(self._settings.name, self._settings.weights, size, self._images)

    def _build_head(self) -> DescriptorHead:
        task = self._validator.pretrained_fold.task
        gaussian = distributed.compute_and_broadcast(
            lambda: GaussianStatistics(task).fit(GaussianHyperparameters(), for_sampling=False)
        )
        return DescriptorHead(gaussian, task.descriptors[~task.unseen])

    def _trial(
        self, backbone: Encoder, settings: TuningSettings, high_size: int
    ) -> dict[str, Any] | None:
        """Train a copy of `backbone` for `_TRIAL_STEPS` steps, and validate it at `high_size`.

        Return the record's trial entry: the AUSUC 'before' and 'after', and the decision 'pays'.
        Return None if there is too little data, or the trial would be half of the stage or more.
        """
        step_count = len(list(draw_batches(self._train_labels, settings, self._settings.seed)))
        if step_count <= 2 * _TRIAL_STEPS or not self._has_enough_data():
            return None
        trial_backbone = copy.deepcopy(backbone)
        self._train(trial_backbone, self._build_head(), settings, "train_lowres", _TRIAL_STEPS)
        validator = self._build_validator(
            TRIAL_SAMPLE_SIZE, work_directory=self.unfinished / _TRIAL
        )
        ausuc_before = round(compute_ausuc(validator.compute_pretrained_margins()), 2)
        trial_margins = validator.compute_margins(_TRIAL, trial_backbone.with_size(high_size))
        ausuc_after = round(compute_ausuc(trial_margins), 2)
        is_successful = is_trial_successful(ausuc_before, ausuc_after, self._settings.min_gain)
        decision = "tuning" if is_successful else "keeping the pretrained weights"
        logger.info(
            f"validation ausuc: pretrained {ausuc_before:.1f}, "
            f"after {_TRIAL_STEPS} steps {ausuc_after:.1f}; {decision}"
        )
        return {"before": ausuc_before, "after": ausuc_after, "pays": is_successful}

    def _train(
        self,
        backbone: Encoder,
        head: DescriptorHead,
        settings: TuningSettings,
        section: str,
        trial_steps: int | None = None,
    ) -> Curve:
        directory_name = f"{_TRIAL} training" if trial_steps else "training"
        resume_directory = ResumeDir(self.unfinished / directory_name)
        with fork_seeded_rng(self._settings.seed):
            return train_backbone(
                backbone,
                head,
                self._train_paths,
                self._train_labels,
                settings,
                self._settings,
                self._runtime,
                section,
                resume_directory,
                max_steps=trial_steps,
            )


def _compute_rounded_h(margins: SeenUnseenMargins) -> float:
    return round(compute_best_h(margins), 2)

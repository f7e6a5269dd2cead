"""The backbone's training loop, for both resolutions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from tqdm import tqdm

from gzsl.classifiers.gaussian import Gaussian
from gzsl.config.backbone import BackboneSettings
from gzsl.config.tuning import TuningSettings
from gzsl.encoders.base import Encoder
from gzsl.finetune.train_step import TrainStep
from gzsl.runtime import distributed
from gzsl.runtime.checkpoint import ResumeDir
from gzsl.runtime.device import Runtime
from gzsl.runtime.threads import open_thread_pool, prefetch_map
from gzsl.runtime.training_loop import Curve, TrainingLoop

_TEMPERATURE = 0.1
_WARMUP_FRACTION = 0.1
# Adam's first updates move every weight by the full learning rate, however small the gradient.
# With a shorter warmup they undo what the previous stage has learned.
_MIN_WARMUP_STEPS = 20


class DescriptorHead(nn.Module):
    """A cosine classifier between whitened features and linearly projected class descriptors.

    logit(x, c) = cos((x / ‖x‖ − mean) · whitening, descriptor_c · regression) / temperature

    It is initialized from the Gaussian model of the pretrained features, because the gradients of
    a random head would distort the backbone.

    Args:
        gaussian: The Gaussian model of the pretrained features.
        descriptors: The descriptors of the training classes, `(classes, descriptor width)`.
    """

    descriptors: Tensor
    whitening: Tensor

    def __init__(self, gaussian: Gaussian, descriptors: Tensor) -> None:
        super().__init__()
        self.register_buffer(
            "descriptors", gaussian.standardise_descriptors(descriptors), persistent=False
        )
        self.register_buffer("whitening", gaussian.whitening.contiguous(), persistent=False)
        self.mean = nn.Parameter(gaussian.feature_mean.clone())
        self.regression = nn.Parameter(gaussian.regression / gaussian.regression.shape[1] ** 0.5)

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` `(batch, width)` to logits `(batch, classes)`."""
        whitened = normalize((normalize(features) - self.mean) @ self.whitening)
        prototypes = normalize(self.descriptors @ self.regression)
        return whitened @ prototypes.T / _TEMPERATURE


def train_backbone(
    backbone: Encoder,
    head: DescriptorHead,
    image_paths: list[Path],
    labels: np.ndarray,
    settings: TuningSettings,
    backbone_settings: BackboneSettings,
    runtime: Runtime,
    section: str,
    resume_directory: ResumeDir,
    max_steps: int | None = None,
) -> Curve:
    """Train `backbone` and `head` in place, leave them on the CPU, and return the training curve.

    Args:
        backbone: The encoder, at the resolution to train at.
        head: The classifier on the features of `backbone`.
        image_paths: The training images.
        labels: Their class indices in `head`, `(len(image_paths),)`.
        settings: The schedule of this stage.
        backbone_settings: The seed and the augmentation, which both stages share.
        runtime: The device, precision and worker count.
        section: The name of `settings` in params.yaml, for messages.
        resume_directory: The directory for checkpoints, from which an interrupted run resumes.
        max_steps: A limit on the step count. The learning rate schedule is shortened to match.

    Raises:
        GzslError: If training diverges.
    """
    batches = list(islice(draw_batches(labels, settings, backbone_settings.seed), max_steps))
    if not batches:
        return []
    train_step = TrainStep(backbone, head, settings, runtime)
    step_count = len(batches)
    size = backbone.spec.size
    loop = TrainingLoop(
        [train_step.optimiser],
        step_count,
        f"{section}.rate",
        resume_directory,
        lambda step: _compute_learning_rate_factor(step, step_count),
    )

    def load_batch(step: int) -> tuple[Tensor, Tensor, int]:
        """Return this process's pixels and labels, and the global batch size."""
        global_batch_size = len(batches[step])
        rank_slice = distributed.get_rank_slice()
        # Augmentations are drawn for the global batch, so they do not depend on the process count.
        rng = np.random.default_rng([backbone_settings.seed, size, step])
        min_crop = [1 - backbone_settings.zoom, 0, 0]
        crops = rng.uniform(min_crop, 1, (global_batch_size, 3))[rank_slice]
        flip_probability = 0.5 if backbone_settings.flip else 0
        flip_mask = (rng.random(global_batch_size) < flip_probability)[rank_slice]
        rows = batches[step][rank_slice]
        pin_memory = runtime.device.type == "cuda"
        pixels = torch.empty(len(rows), size, size, 3, dtype=torch.uint8, pin_memory=pin_memory)
        for index, row in enumerate(rows):
            image = backbone.preprocess(image_paths[row], crops[index])
            pixels[index] = image.flip(1) if flip_mask[index] else image
        return pixels, torch.from_numpy(labels[rows]), global_batch_size

    with open_thread_pool(train_step.streams) as pool:
        loader = prefetch_map(load_batch, loop.remaining, runtime.workers)
        progress_bar = tqdm(
            loader, desc=section, total=step_count, unit="step", initial=loop.done, mininterval=1
        )
        for pixels, targets, global_batch_size in progress_bar:
            loop.advance(train_step.step(pixels, targets, global_batch_size, pool))
    train_step.optimiser.zero_grad()
    backbone.cpu()
    head.cpu()
    backbone.spec = replace(backbone.spec, tuned=True)
    return loop.curve


def draw_batches(labels: np.ndarray, settings: TuningSettings, seed: int) -> Iterator[np.ndarray]:
    """Yield class-balanced batches of indices into `labels`, for `settings.epochs` epochs.

    An epoch takes the next `settings.images_per_class` rows from a cyclic permutation of each
    class, and shuffles them. Its last batch may be smaller than `settings.batch_size`.
    """
    rng = np.random.default_rng(seed)
    per_class = settings.images_per_class
    sorted_rows = np.argsort(labels, kind="stable")
    class_starts = np.flatnonzero(np.diff(labels[sorted_rows])) + 1
    rows_by_class = np.split(sorted_rows, class_starts)
    schedule = np.stack(
        [np.resize(rng.permutation(rows), settings.epochs * per_class) for rows in rows_by_class]
    )
    for epoch in range(settings.epochs):
        rows = rng.permutation(schedule[:, epoch * per_class : (epoch + 1) * per_class].ravel())
        yield from np.split(rows, range(settings.batch_size, len(rows), settings.batch_size))


def _compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the minimum of a linear warmup and a cosine decay from 1 to 0."""
    warmup_steps = max(math.ceil(_WARMUP_FRACTION * step_count), _MIN_WARMUP_STEPS)
    warmup_factor = (step + 1) / warmup_steps
    cosine_factor = (1 + math.cos(math.pi * step / step_count)) / 2
    return min(warmup_factor, cosine_factor)

"""The steps that `train_lowres` and `finetune_highres` share."""

from pathlib import Path

from gzsl.datasets.schema import Classes, Images
from gzsl.encoders.cache import FeatureCache
from gzsl.finetune.tuner import Tuner
from gzsl.io.files import write_curve
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason, write_skip_marker
from gzsl.runtime import distributed
from gzsl.runtime.device import Runtime


def build_tuner(context: StageContext, images: Images, resume_directory: Path) -> Tuner:
    """Return a tuner for `images` that keeps its intermediate state in `resume_directory`."""
    params = context.params
    return Tuner(
        images,
        Classes.read(context.resolve(paths.DESCRIBED)),
        context.resolve(paths.PRETRAINED_FEATURES),
        context.resolve_settings(params.backbone),
        Runtime.from_settings(params.runtime),
        resume_directory,
        FeatureCache.from_settings(params.runtime, context.workspace),
    )


def skip_tuning(checkpoint_directory: Path, curve_path: Path, reason: SkipReason) -> None:
    """Write a skip marker as the checkpoint, and an empty training curve for `dvc plots`."""
    if distributed.is_main_process():
        write_skip_marker(checkpoint_directory, reason)
        write_curve(curve_path, [], ["step", "loss", "accuracy"])

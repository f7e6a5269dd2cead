"""The stage `train_lowres`: the first phase of backbone tuning."""

from gzsl.finetune.tuner import write_checkpoint
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason
from gzsl.pipeline.tuning import build_tuner, skip_tuning


def train_low_resolution(context: StageContext) -> None:
    """Train the backbone on the seen classes at low resolution.

    The stage is skipped if data.features or backbone.keep is set.

    Raises:
        GzslError: train_lowres.size is invalid for the backbone, or training diverges.
    """
    context.run_distributed(_train_backbone)


def _train_backbone(context: StageContext) -> None:
    params = context.params
    images = context.read_images(paths.IMAGES)
    output_directory = context.resolve(paths.LOWRES)
    curve_path = context.resolve(paths.LOWRES_CURVE)
    if images.root is None:
        skip_tuning(output_directory, curve_path, SkipReason.PRECOMPUTED_FEATURES)
        return
    if params.backbone.keep is not None:
        skip_tuning(output_directory, curve_path, SkipReason.KEPT_BACKBONE)
        return
    with (
        context.open_resume_directory("train_lowres") as resume_directory,
        write_checkpoint(output_directory, curve_path) as (temp_directory, curve),
    ):
        tuner = build_tuner(context, images, resume_directory)
        curve += tuner.train_low_resolution(
            params.train_lowres, params.finetune_highres.size, temp_directory
        )

"""The stage `finetune_highres`: the second phase of backbone tuning."""

from dataclasses import replace

from gzsl.datasets.backbone_files import USED_IMAGES_FILE, read_used_images
from gzsl.datasets.schema import Images
from gzsl.finetune.tuner import write_checkpoint, write_untuned_checkpoint
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason
from gzsl.pipeline.tuning import build_tuner, skip_tuning


def finetune_high_resolution(context: StageContext) -> None:
    """Fine-tune the backbone at high resolution, and save the weights that validate best.

    The stage is skipped if data.features is set, and copies backbone.keep if that is set.

    Raises:
        GzslError: finetune_highres.size is invalid for the backbone, or training diverges.
    """
    context.run_distributed(_finetune_backbone)


def _finetune_backbone(context: StageContext) -> None:
    params = context.params
    images = context.read_images(paths.IMAGES)
    output_directory = context.resolve(paths.HIGHRES)
    curve_path = context.resolve(paths.HIGHRES_CURVE)
    if images.root is None:
        skip_tuning(output_directory, curve_path, SkipReason.PRECOMPUTED_FEATURES)
        return
    if params.backbone.keep is not None:
        write_untuned_checkpoint(
            output_directory, curve_path, context.resolve(params.backbone.keep)
        )
        return
    with (
        context.open_resume_directory("finetune_highres") as resume_directory,
        write_checkpoint(output_directory, curve_path) as (temp_directory, curve),
    ):
        tuner = build_tuner(context, images, resume_directory)
        curve += tuner.train_high_resolution(
            params.finetune_highres, context.resolve(paths.LOWRES), temp_directory
        )
        # Store the unresolved root, so that the output is independent of the project directory.
        stored_root = Images.read(context.resolve(paths.IMAGES)).root
        replace(read_used_images(temp_directory), root=stored_root).write(
            temp_directory / USED_IMAGES_FILE
        )

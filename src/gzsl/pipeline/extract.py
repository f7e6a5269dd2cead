"""The stages `extract@pretrained` and `extract@tuned`: the backbone features of every image."""

from pathlib import Path

from gzsl.datasets.backbone_files import BACKBONE, require_no_leakage
from gzsl.datasets.schema import Images
from gzsl.datasets.shards import copy_shards
from gzsl.encoders.base import Encoder
from gzsl.encoders.cache import FeatureCache
from gzsl.encoders.factory import load_encoder
from gzsl.encoders.resolution import load_backbone
from gzsl.encoders.shard_extraction import extract_shards
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.runtime import distributed
from gzsl.runtime.device import Runtime


def extract_pretrained_features(context: StageContext) -> None:
    """Extract features with the pretrained backbone, or copy those of data.features."""
    context.run_distributed(_extract_pretrained)


def extract_tuned_features(context: StageContext) -> None:
    """Extract features with the tuned backbone, or copy the pretrained ones if it is unchanged.

    Raises:
        GzslError: The backbone was tuned on images that now validate or test it.
    """
    context.run_distributed(_extract_tuned)


def _extract_pretrained(context: StageContext) -> None:
    params = context.params
    images = context.read_images(paths.IMAGES)
    output_directory = context.resolve(paths.PRETRAINED_FEATURES)
    if images.root is None:
        _copy_on_main_process(context.resolve(paths.PRECOMPUTED_FEATURES), output_directory)
        return
    weights_path = params.backbone.weights and context.resolve(params.backbone.weights)
    backbone = load_backbone(
        params.backbone.name, weights_path, params.finetune_highres.size, images
    )
    _extract_features(context, "extract@pretrained", backbone, images, output_directory)


def _extract_tuned(context: StageContext) -> None:
    images = context.read_images(paths.IMAGES)
    output_directory = context.resolve(paths.TUNED_FEATURES)
    if images.root is None:
        _copy_on_main_process(context.resolve(paths.PRECOMPUTED_FEATURES), output_directory)
        return
    checkpoint_directory = context.resolve(paths.HIGHRES)
    require_no_leakage(checkpoint_directory, images)
    backbone = load_encoder(checkpoint_directory, BACKBONE)
    if not backbone.spec.tuned and context.params.backbone.keep is None:
        _copy_on_main_process(context.resolve(paths.PRETRAINED_FEATURES), output_directory)
        return
    _extract_features(context, "extract@tuned", backbone, images, output_directory)


def _extract_features(
    context: StageContext,
    stage_name: str,
    backbone: Encoder,
    images: Images,
    output_directory: Path,
) -> None:
    runtime = Runtime.from_settings(context.params.runtime)
    cache = FeatureCache.from_settings(context.params.runtime, context.workspace)
    with context.open_resume_directory(stage_name) as shard_directory:
        extract_shards(backbone, images, shard_directory, runtime, cache)
        _copy_on_main_process(shard_directory, output_directory)


def _copy_on_main_process(shard_directory: Path, output_directory: Path) -> None:
    if distributed.is_main_process():
        copy_shards(shard_directory, output_directory)

"""The stage `extract_language`: the language model's image tower and its features."""

from gzsl.config.language import resolve_model_name
from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.shards import copy_shards
from gzsl.io.files import atomic_directory, read_json
from gzsl.io.language_files import LanguageFiles
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason, write_skip_marker


def extract_language_features(context: StageContext) -> None:
    """Save the image tower and extract every image's features, if a language model is used."""
    if read_json(context.resolve(paths.LANGUAGE_REVISION)) is None:
        for output_path in (paths.LANGUAGE_FEATURES, paths.LANGUAGE_MODEL):
            write_skip_marker(context.resolve(output_path), SkipReason.NO_LANGUAGE_MODEL)
        return
    context.run_distributed(_extract_features)


def _extract_features(context: StageContext) -> None:
    # These modules import torch, which a skipped stage does not need.
    from gzsl.encoders.cache import FeatureCache
    from gzsl.encoders.open_clip_encoder import OpenClipEncoder
    from gzsl.encoders.shard_extraction import extract_shards
    from gzsl.runtime import distributed
    from gzsl.runtime.device import Runtime

    params = context.params
    model_files = LanguageFiles.find(resolve_model_name(params.language.model), context.workspace)
    encoder = OpenClipEncoder.from_pretrained(model_files)
    runtime = Runtime.from_settings(params.runtime)
    cache = FeatureCache.from_settings(params.runtime, context.workspace)
    with context.open_resume_directory("extract_language") as shard_directory:
        extract_shards(encoder, context.read_images(paths.IMAGES), shard_directory, runtime, cache)
        if distributed.is_main_process():
            copy_shards(shard_directory, context.resolve(paths.LANGUAGE_FEATURES))
            with atomic_directory(context.resolve(paths.LANGUAGE_MODEL)) as temp_directory:
                encoder.save(temp_directory, LANGUAGE)

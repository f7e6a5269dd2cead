"""The stage `extract_unlabelled`: the image table and the features of data.unlabelled."""

from dataclasses import replace

from gzsl.datasets.schema import IMAGES_FILE, SUMMARY_FILE
from gzsl.datasets.shards import copy_shards
from gzsl.io.files import atomic_directory, write_json
from gzsl.log import logger
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason, read_skip_reason, write_skip_marker


def extract_unlabelled_features(context: StageContext) -> None:
    """List the images of data.unlabelled, if it is set, and extract features with each encoder.

    Raises:
        GzslError: data.unlabelled holds no images, or data.features is set too.
    """
    if context.params.data.unlabelled is None:
        write_skip_marker(context.resolve(paths.POOL), SkipReason.NO_UNLABELLED_IMAGES)
        return
    context.run_distributed(_extract_features)


def _extract_features(context: StageContext) -> None:
    # These modules import torch, which a skipped stage does not need.
    from gzsl.datasets.readers.unlabelled_pool import read_pool
    from gzsl.encoders.cache import FeatureCache
    from gzsl.encoders.factory import load_encoder
    from gzsl.encoders.shard_extraction import extract_shards
    from gzsl.runtime import distributed
    from gzsl.runtime.device import Runtime

    params = context.params
    pool_directory = params.data.unlabelled
    assert pool_directory is not None
    pool, notes = distributed.compute_and_broadcast(
        lambda: read_pool(context.resolve(pool_directory), context.read_images(paths.IMAGES))
    )
    runtime = Runtime.from_settings(params.runtime)
    cache = FeatureCache.from_settings(params.runtime, context.workspace)
    encoder_directories = {
        name: directory
        for name, directory in context.resolve_all(paths.ENCODER_OF).items()
        if read_skip_reason(directory) is None
    }
    with context.open_resume_directory("extract_unlabelled") as resume_directory:
        for name, directory in encoder_directories.items():
            extract_shards(
                load_encoder(directory, name), pool, resume_directory / name, runtime, cache
            )
        if distributed.is_main_process():
            with atomic_directory(context.resolve(paths.POOL)) as temp_directory:
                for name in encoder_directories:
                    copy_shards(resume_directory / name, temp_directory / name)
                replace(pool, root=pool_directory.as_posix()).write(temp_directory / IMAGES_FILE)
                write_json(temp_directory / SUMMARY_FILE, {"notes": notes})
            logger.info("\n".join(notes))

"""Extraction of a dataset's features into shards, through the feature cache."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from gzsl.datasets.schema import Images
from gzsl.datasets.shards import get_shard_path, get_shard_slices, write_shard
from gzsl.encoders.base import Encoder
from gzsl.encoders.cache import CachedFeatures, FeatureCache, compute_encoder_key
from gzsl.encoders.extractor import Extractor
from gzsl.errors import GzslError
from gzsl.io.files import hash_file
from gzsl.log import logger
from gzsl.runtime import distributed
from gzsl.runtime.device import Runtime
from gzsl.runtime.threads import prefetch_map

_HASH_BATCH_SIZE = 64  # files per hashing task


def extract_shards(
    encoder: Encoder,
    images: Images,
    output_directory: Path,
    runtime: Runtime,
    cache: FeatureCache | None = None,
) -> None:
    """Write the feature shards of `images` that are missing from `output_directory`.

    Shards are written one at a time, so an interrupted run resumes. Every process must call this
    function, and each writes whole shards. Images found in `cache` are not decoded.

    Raise `UnreadableImage` if decoding fails, and `GzslError` if a file changed after the split.
    """
    shards = get_shard_slices(len(images.path))
    missing_shards = distributed.compute_and_broadcast(
        lambda: [rows for rows in shards if not get_shard_path(output_directory, rows).exists()]
    )
    if local_shards := missing_shards[distributed.get_rank_slice()]:
        _write_shards(encoder, images, local_shards, output_directory, runtime, cache)
    distributed.barrier()


def _write_shards(
    encoder: Encoder,
    images: Images,
    shards: Sequence[slice],
    output_directory: Path,
    runtime: Runtime,
    cache: FeatureCache | None,
) -> None:
    all_digests = np.concatenate([images.sha256[rows] for rows in shards])
    cached = cache and CachedFeatures(cache, compute_encoder_key(encoder, runtime), all_digests)
    # The extractor is built only on the first cache miss.
    get_extractor = functools.cache(lambda: Extractor([encoder], runtime, full_batches=True))
    precision = "int8" if runtime.int8 else str(runtime.dtype).removeprefix("torch.")
    metadata = {"backbone": asdict(encoder.spec) | {"precision": precision}}
    image_count = len(all_digests)
    extracted_count = 0
    with tqdm(total=image_count, desc="extracting", unit="image", mininterval=1) as progress_bar:
        for rows in shards:
            digests = images.sha256[rows]
            feature_by_digest = cached.read(digests) if cached else {}
            uncached_paths = {
                digest: path
                for digest, path in zip(digests, images.files(rows), strict=True)
                if digest not in feature_by_digest
            }
            progress_bar.update(len(digests) - len(uncached_paths))
            if uncached_paths:
                extracted = get_extractor()(list(uncached_paths.values()), progress_bar)
                _verify_digests(uncached_paths, runtime.workers)
                new_features = dict(zip(uncached_paths, extracted, strict=True))
                if cached:
                    cached.write(new_features)
                feature_by_digest |= new_features
                extracted_count += len(new_features)
            features = np.stack([feature_by_digest[digest] for digest in digests])
            write_shard(output_directory, images, rows, features, metadata)
    logger.info(
        f"extracted {extracted_count:,} of {image_count:,} images; "
        "the others were cached or duplicates"
    )


def _verify_digests(path_by_digest: Mapping[str, Path], worker_count: int) -> None:
    """Raise `GzslError` if a file no longer has its digest.

    A feature cached under the digest of other content would corrupt every later run.
    """

    def find_modified_files(batch: Iterable[tuple[str, Path]]) -> list[Path]:
        return [path for digest, path in batch if hash_file(path) != digest]

    batches = batched(path_by_digest.items(), _HASH_BATCH_SIZE)
    for modified_paths in prefetch_map(find_modified_files, batches, worker_count):
        if modified_paths:
            raise GzslError(
                f"{modified_paths[0]} has changed since the split: run `dvc repro` again"
            )

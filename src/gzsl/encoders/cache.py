"""A content-addressed feature cache that persists between runs, outside DVC.

The cache directory contains packs: immutable files of a few thousand features, written atomically.
Concurrent jobs therefore read without locks, and a deleted or corrupt pack is only a cache miss.
"""

import hashlib
import inspect
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gzsl.config.runtime import RuntimeSettings
from gzsl.encoders.base import Encoder
from gzsl.io.atomic import remove_stale_temp_files
from gzsl.io.files import atomic_write, hash_file, write_text
from gzsl.log import logger
from gzsl.runtime.device import Runtime

# The modules that run between an image file and its feature, apart from the encoder's own module.
# A test checks this list against the import graph.
EXTRACTION_CODE = (
    "encoders/base.py",
    "encoders/extractor.py",
    "encoders/fusion.py",
    "encoders/quantization.py",
    "runtime/operators.py",
    "io/bit_depth.py",
    "io/color_profiles.py",
    "io/image_repair.py",
    "io/images.py",
)
_DISTRIBUTIONS = ("torch", "timm", "pillow", "numpy")
# Further modules and distributions, by `EncoderSpec.library`.
_EXTRA_CODE = {"open_clip": ("encoders/open_clip_tower.py",)}
_EXTRA_DISTRIBUTIONS = {"open_clip": ("open_clip_torch",)}
# The encoder key, then a hash of the pack's digests.
_PACK_NAME_PATTERN = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.features")


@dataclass(frozen=True)
class FeatureCache:
    """The location and the size limit of the cache, which all encoders share."""

    directory: Path
    max_bytes: int

    @classmethod
    def from_settings(cls, settings: RuntimeSettings, workspace: Path) -> FeatureCache | None:
        """Return the cache that `settings` describe, or None if `settings.cache_gb` is 0.

        A relative `settings.cache` is resolved against `workspace`, so experiments share the cache.
        """
        max_bytes = round(settings.cache_gb * 1e9)
        if not max_bytes:
            return None
        return cls(workspace / settings.cache.expanduser(), max_bytes)

    def evict_packs(self) -> None:
        """Delete the least recently used packs until the remaining ones fit in `max_bytes`."""
        remove_stale_temp_files(self.directory)
        packs = []
        for path in self.directory.iterdir():
            if _PACK_NAME_PATTERN.fullmatch(path.name):  # the user may keep other files here
                with suppress(FileNotFoundError):
                    packs.append((path.stat(), path))
        total_bytes = 0
        for stat, path in sorted(packs, key=lambda pack: -pack[0].st_mtime_ns):
            total_bytes += stat.st_size
            if total_bytes > self.max_bytes:
                path.unlink(missing_ok=True)


class CachedFeatures:
    """The cache entries of one encoder, by the hexadecimal SHA-256 digest of each input.

    Args:
        cache: The cache to read and write.
        encoder_key: The result of `compute_encoder_key`.
        digests: The digests to index. `read` finds no others.
    """

    def __init__(self, cache: FeatureCache, encoder_key: str, digests: Iterable[str]) -> None:
        self._cache = cache
        self._encoder_key = encoder_key
        self._is_writable = True
        self._locations: dict[str, tuple[Path, int]] = {}  # digest -> (pack, row)
        requested_digests = set(digests)
        for pack_path in cache.directory.glob(f"{encoder_key}-*.features"):
            with suppress(OSError, SafetensorError), safe_open(pack_path, "np") as pack:
                for row, digest_bytes in enumerate(pack.get_tensor("images")):
                    digest = digest_bytes.tobytes().hex()
                    if digest in requested_digests:
                        self._locations[digest] = (pack_path, row)

    def read(self, digests: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the feature `(width,)` of each of `digests` that is cached with a valid checksum.

        A pack that is read is marked as recently used, or deleted if a checksum does not match.
        """
        entries_by_pack = defaultdict(list)
        for digest in self._locations.keys() & digests:
            pack_path, row = self._locations[digest]
            entries_by_pack[pack_path].append((digest, row))
        features = {}
        for pack_path, entries in entries_by_pack.items():
            with suppress(OSError, SafetensorError), safe_open(pack_path, "np") as pack:
                stored_features = pack.get_slice("features")
                checksums = pack.get_tensor("checksums")
                for digest, row in entries:
                    feature = stored_features[row]
                    if _compute_checksum(digest, feature) == checksums[row]:
                        features[digest] = feature
                if all(digest in features for digest, _ in entries):
                    os.utime(pack_path)
                else:
                    pack_path.unlink()
        return features

    def write(self, features: Mapping[str, np.ndarray]) -> None:
        """Store `features`, by digest, as one pack, then evict packs over the size limit.

        An I/O error is logged once and disables further writes; it is not raised.
        """
        if not features or not self._is_writable:
            return
        digest_bytes = bytes.fromhex("".join(features))
        checksums = [_compute_checksum(digest, feature) for digest, feature in features.items()]
        tensors = {
            "images": np.frombuffer(digest_bytes, np.uint8).reshape(len(features), -1),
            "features": np.stack(list(features.values())),
            "checksums": np.array(checksums, np.int64),
        }
        directory = self._cache.directory
        pack_hash = hashlib.sha256(digest_bytes).hexdigest()[:16]
        try:
            if not directory.exists():
                write_text(directory / ".gitignore", "*\n")
            with atomic_write(directory / f"{self._encoder_key}-{pack_hash}.features") as temp_path:
                temp_path.write_bytes(save(tensors))
            self._cache.evict_packs()
        except FileNotFoundError:  # the cache directory was deleted concurrently
            pass
        except OSError as error:
            logger.warning(
                f"cannot write to the feature cache {directory} ({error}), so new features are "
                "not cached: set runtime.cache to a writable directory"
            )
            self._is_writable = False


def compute_encoder_key(encoder: Encoder, runtime: Runtime) -> str:
    """Return 32 hexadecimal digits that identify all inputs to a feature, apart from the image.

    The hash covers the spec, the weights, the precision and hardware, library versions and code.
    """
    package_directory = Path(__file__).parents[1]
    distributions = (*_DISTRIBUTIONS, *_EXTRA_DISTRIBUTIONS.get(encoder.spec.library, ()))
    source_files = (*EXTRACTION_CODE, *_EXTRA_CODE.get(encoder.spec.library, ()))
    key_parts = [
        asdict(encoder.spec),
        runtime.get_numerics_key(),
        [version(name) for name in distributions],
        [hash_file(package_directory / name) for name in source_files],
        hash_file(Path(inspect.getfile(type(encoder)))),
    ]
    hasher = hashlib.sha256(repr(key_parts).encode())
    for name, tensor in sorted(encoder.state_dict().items()):
        hasher.update(name.encode())
        hasher.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def _compute_checksum(digest: str, feature: np.ndarray) -> int:
    return zlib.crc32(feature.tobytes(), zlib.crc32(digest.encode()))

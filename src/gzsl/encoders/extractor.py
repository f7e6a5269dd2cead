"""Batched feature extraction, shared by the pipeline and by prediction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from gzsl.encoders.base import Encoder
from gzsl.encoders.fusion import fuse_blocks, select_attention_kernel
from gzsl.encoders.quantization import quantize_encoder
from gzsl.io.images import ImageLike, UnreadableImage, open_rgb
from gzsl.runtime.device import Runtime
from gzsl.runtime.threads import prefetch_map

_CPU_TOKENS_PER_BATCH = 600  # the activations then fit in the CPU cache
_GPU_TOKENS_PER_BATCH = 65_536
_DECODE_BATCH_SIZE = 8  # images per decoding task, when the encoders run on a GPU
# The largest range of each channel's values in a blank image. Satellite images of calm sea have a
# range of 6 or more.
_MAX_BLANK_RANGE = 2

_DecodeResult = list[Tensor] | UnreadableImage  # the pixels for each encoder, or the error


class ExtractedImage(NamedTuple):
    """An image's feature, and whether it has a single color, which the feature does not show."""

    feature: np.ndarray
    is_blank: bool


class Extractor:
    """Frozen copies of encoders, optimized for the hardware, whose features are concatenated.

    Args:
        encoders: The encoders to copy. They are not modified.
        runtime: The device, precision and worker count.
        full_batches: Pad a short batch to `batch_size`. Kernels round differently for different
            shapes, so only then is a feature bitwise independent of the number of images.
    """

    def __init__(
        self, encoders: Sequence[Encoder], runtime: Runtime, full_batches: bool = False
    ) -> None:
        self.runtime = runtime
        self.full_batches = full_batches
        self._is_on_cpu = runtime.device.type == "cpu"
        tokens_per_batch = _CPU_TOKENS_PER_BATCH if self._is_on_cpu else _GPU_TOKENS_PER_BATCH
        tokens_per_image = max(encoder.token_count for encoder in encoders)
        self.batch_size = max(1, tokens_per_batch // tokens_per_image)
        self.encoders = [encoder.copy_for_inference() for encoder in encoders]
        for encoder in self.encoders:
            select_attention_kernel(encoder, runtime, training=False)
            batch_token_count = self.batch_size * encoder.token_count
            is_quantized = runtime.int8 and quantize_encoder(encoder, batch_token_count)
            if runtime.cpu_bf16 and not is_quantized:
                fuse_blocks(encoder, batch_token_count)
            encoder.to(runtime.device, runtime.dtype)

    def iter_features(
        self, sources: Iterable[ImageLike]
    ) -> Iterator[ExtractedImage | UnreadableImage]:
        """Yield the result for each of `sources` in order. A decoding error is yielded too."""
        return self._stream_on_cpu(sources) if self._is_on_cpu else self._stream_on_gpu(sources)

    def __call__(
        self, sources: Sequence[ImageLike], progress_bar: tqdm | None = None
    ) -> np.ndarray:
        """Return features `(len(sources), width)`. Raise `UnreadableImage` if decoding fails."""
        features, _ = self.extract_with_blank_mask(sources, progress_bar)
        return features

    def extract_with_blank_mask(
        self, sources: Sequence[ImageLike], progress_bar: tqdm | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return features `(n, width)` and a mask `(n,)` of the single-color images in `sources`.

        `progress_bar` advances once per image. Raise `UnreadableImage` if decoding fails.
        """
        width = sum(encoder.width for encoder in self.encoders)
        features = np.empty((len(sources), width), np.float32)
        blank_mask = np.empty(len(sources), bool)
        for row, result in enumerate(self.iter_features(sources)):
            if isinstance(result, UnreadableImage):
                raise result
            features[row] = result.feature
            blank_mask[row] = result.is_blank
            if progress_bar is not None:
                progress_bar.update()
        return features, blank_mask

    def _stream_on_cpu(
        self, sources: Iterable[ImageLike]
    ) -> Iterator[ExtractedImage | UnreadableImage]:
        """Decode and embed one whole batch in each worker thread."""
        worker_count = self.runtime.workers
        batches: Iterator[Sequence[ImageLike]] = batched(sources, self.batch_size)
        if not self.full_batches:
            # Fewer batches than workers still use all cores, which can change the rounding.
            first_batches = list(islice(batches, worker_count))
            worker_count = max(1, len(first_batches))
            batches = chain(first_batches, batches)
        for results in prefetch_map(self._extract_batch, batches, worker_count):
            yield from results

    def _stream_on_gpu(
        self, sources: Iterable[ImageLike]
    ) -> Iterator[ExtractedImage | UnreadableImage]:
        """Decode in the worker threads, and embed in the calling thread."""
        source_batches = batched(sources, _DECODE_BATCH_SIZE)
        decoded_batches = prefetch_map(self._decode_batch, source_batches, self.runtime.workers)
        for batch in batched(chain.from_iterable(decoded_batches), self.batch_size):
            yield from self._embed_batch(batch)

    def _extract_batch(
        self, sources: Sequence[ImageLike]
    ) -> list[ExtractedImage | UnreadableImage]:
        return self._embed_batch(self._decode_batch(sources))

    def _decode_batch(self, sources: Sequence[ImageLike]) -> list[_DecodeResult]:
        results: list[_DecodeResult] = []
        decode_sizes = {encoder.decode_size for encoder in self.encoders}
        for source in sources:
            try:
                image_by_size = {size: open_rgb(source, size) for size in decode_sizes}
                pixels_by_encoder = [
                    encoder.crop_and_resize(image_by_size[encoder.decode_size])
                    for encoder in self.encoders
                ]
                results.append(pixels_by_encoder)
            except UnreadableImage as error:
                results.append(error)
        return results

    @torch.inference_mode()
    def _embed_batch(
        self, batch: Sequence[_DecodeResult]
    ) -> list[ExtractedImage | UnreadableImage]:
        images = [item for item in batch if isinstance(item, list)]
        if not images:
            return [item for item in batch if isinstance(item, UnreadableImage)]
        if self.full_batches:
            images += images[:1] * (self.batch_size - len(images))
        pixels_by_encoder = zip(*images, strict=True)
        features_by_encoder = [
            encoder(torch.stack(pixels).to(self.runtime.device))
            for encoder, pixels in zip(self.encoders, pixels_by_encoder, strict=True)
        ]
        features = iter(torch.cat(features_by_encoder, dim=1).cpu().numpy())
        return [
            ExtractedImage(next(features), _is_blank(item[0])) if isinstance(item, list) else item
            for item in batch
        ]


def _is_blank(pixels: Tensor) -> bool:
    """Return whether `pixels` `(size, size, 3)` have a single color."""
    values = pixels.numpy()
    # Reducing one axis at a time is many times faster than reducing both at once.
    channel_ranges = values.max(0).max(0) - values.min(0).min(0)
    return bool(channel_ranges.max() <= _MAX_BLANK_RANGE)

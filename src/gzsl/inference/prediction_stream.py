"""Streaming prediction for image files and directories."""

from collections.abc import Iterator
from itertools import batched, tee
from pathlib import Path
from typing import Any

import numpy as np

from gzsl.encoders.extractor import ExtractedImage
from gzsl.errors import GzslError
from gzsl.inference.explanations import explain_pairs
from gzsl.inference.predictor import Among, Predictor, Shares
from gzsl.io.discovery import find_input_images
from gzsl.io.images import UnreadableImage
from gzsl.log import logger

Row = dict[str, Any]
_BATCH_SIZE = 32


class Predictions:
    """An iterable of output rows, with the keys `columns`, for the images in `inputs`.

    `inputs` are files or directories. Each image has a row for each of its `top_k` most probable
    classes, and the first row has up to `reason_count` reasons. `among` and `shares` are as in
    `Predictor`. Unreadable images are logged, and counted in `failures`.

    Raise `GzslError` if a directory contains no images or `among` is invalid.
    """

    def __init__(
        self,
        model: Predictor,
        inputs: list[Path],
        top_k: int,
        among: Among,
        reason_count: int,
        shares: Shares,
    ) -> None:
        for path in inputs:
            if path.is_dir() and not any(find_input_images(path)):
                raise GzslError(f"{path} holds no images: give image files or their directory")
        model.get_class_mask(among)  # raises before any output is written
        self.model = model
        self.inputs = inputs
        self.top_k = top_k
        self.among = among
        self.reason_count = reason_count
        self.shares = shares
        self.columns = ["path", "predicted", "probability"]
        if top_k > 1:
            self.columns.append("rank")
        if reason_count:
            self.columns.append("why")
        self.columns.append("familiar")
        self.failures = 0

    def __iter__(self) -> Iterator[Row]:
        for batch in batched(self._extract_readable_images(), _BATCH_SIZE):
            paths, images = zip(*batch, strict=True)
            features, is_blank = map(np.stack, zip(*images, strict=True))
            yield from self._predict_batch(paths, features, is_blank)

    def _predict_batch(
        self, paths: tuple[Path, ...], features: np.ndarray, is_blank: np.ndarray
    ) -> Iterator[Row]:
        k = max(self.top_k, 2)  # an explanation needs the second class
        class_indices, probabilities = self.model.predict_top_k(
            features, k, self.among, self.shares
        )
        is_familiar = self.model.is_familiar(features, is_blank)
        reasons = None
        if self.reason_count:
            reasons = explain_pairs(self.model, features, class_indices, self.reason_count)
        for row, path in enumerate(paths):
            for rank, class_index in enumerate(class_indices[row, : self.top_k]):
                values = {
                    "path": str(path).encode(errors="backslashreplace").decode(),
                    "predicted": self.model.classes_[class_index],
                    "probability": round(float(probabilities[row, rank]), 6),
                    "rank": rank + 1,
                    "why": "; ".join(reasons[row]) if reasons and rank == 0 else "",
                    "familiar": None if is_familiar is None else bool(is_familiar[row]),
                }
                yield {column: values[column] for column in self.columns}

    def _extract_readable_images(self) -> Iterator[tuple[Path, ExtractedImage]]:
        sources, paths = tee(self._iter_image_paths())
        for result, path in zip(self.model.extractor.iter_features(sources), paths, strict=True):
            if isinstance(result, UnreadableImage):
                logger.warning(f"unreadable: {result}")
                self.failures += 1
            else:
                yield path, result

    def _iter_image_paths(self) -> Iterator[Path]:
        for path in self.inputs:
            if path.is_dir():
                yield from find_input_images(path)
            else:
                yield path

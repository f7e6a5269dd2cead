"""Detection of duplicate images, including resized and re-encoded ones."""

from collections.abc import Callable

import imagehash
import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gzsl.datasets.schema import TEST, Images
from gzsl.errors import format_truncated_list

# Maps a row mask of an image table to the result of `group_duplicates` for the selected rows.
GroupDuplicates = Callable[[np.ndarray], np.ndarray]

MIN_DECODED_SIZE = 64  # shorter side, in pixels, that a signature needs
_DOWNSAMPLED_SIZE = 32
_HASH_BYTES = 8
_GRAY_THUMBNAIL_SIZE = 20
_COLOR_THUMBNAIL_SIZE = 4  # coarse, because JPEG subsamples the chroma channels
SIGNATURE_BYTES = _HASH_BYTES + _GRAY_THUMBNAIL_SIZE**2 + 3 * _COLOR_THUMBNAIL_SIZE**2
_GRAY_SLICE = slice(_HASH_BYTES, _HASH_BYTES + _GRAY_THUMBNAIL_SIZE**2)
_COLOR_SLICE = slice(_GRAY_SLICE.stop, SIGNATURE_BYTES)

# A photograph and its duplicate differ by up to 4 hash bits and 0.05 of their contrast. Two noisy
# shots of one scene differ by 0.08 of their contrast or more.
_MAX_HAMMING_DISTANCE = 10
_MAX_RELATIVE_DIFFERENCE = 0.07
_CONTRAST_FLOOR = 10  # contrast of a single-color image, in gray levels
_SEARCH_WINDOW = 32  # successors that each image is compared with, in each sort order
_PAIR_BATCH_SIZE = 2**14


def compute_signature(image: Image.Image) -> np.ndarray:
    """Return the uint8 signature `(SIGNATURE_BYTES,)` of an RGB image.

    It concatenates the perceptual hash, a grayscale thumbnail and a color thumbnail.
    """
    downsampled = image.resize((_DOWNSAMPLED_SIZE,) * 2, Image.Resampling.BICUBIC, reducing_gap=3)
    gray_thumbnail = downsampled.convert("L").resize((_GRAY_THUMBNAIL_SIZE,) * 2)
    color_thumbnail = downsampled.resize((_COLOR_THUMBNAIL_SIZE,) * 2)
    perceptual_hash = np.packbits(imagehash.phash(downsampled).hash)
    return np.concatenate(
        [perceptual_hash, np.asarray(gray_thumbnail).ravel(), np.asarray(color_thumbnail).ravel()]
    )


def group_duplicates(signatures: np.ndarray, labels: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return a group id `(n,)` for each image. Duplicates have the same id.

    Identical files are duplicates in any class, and similar images only within a class. If one
    group of similar images covers more than half of its class, as with a fixed camera, the
    similarity is a property of the class, and only identical files in that group are duplicates.

    Args:
        signatures: `(n, SIGNATURE_BYTES)`, from `compute_signature`.
        labels: Class indices `(n,)`.
        digests: SHA-256 hex digests `(n,)` of the files.
    """
    image_count = len(labels)
    _, first_rows, content_ids = np.unique(
        digests.astype("S64"), return_index=True, return_inverse=True
    )
    identical_pairs = np.stack([np.arange(image_count), first_rows[content_ids]])
    similar_pairs = _find_similar_pairs(signatures, labels)
    group_ids = _label_components(similar_pairs, image_count)
    in_majority_group = 2 * np.bincount(group_ids)[group_ids] > np.bincount(labels)[labels]
    near_duplicate_pairs = similar_pairs[:, ~in_majority_group[similar_pairs[0]]]
    return _label_components(np.hstack([identical_pairs, near_duplicate_pairs]), image_count)


def match_duplicates(signatures: np.ndarray, reference_signatures: np.ndarray) -> np.ndarray:
    """Return a mask `(n,)` of the `signatures` that duplicate a reference image of any class.

    Both arguments have shape `(rows, SIGNATURE_BYTES)`.
    """
    reference_count = len(reference_signatures)
    combined = np.concatenate([reference_signatures, signatures])
    lower_rows, higher_rows = _find_similar_pairs(combined, np.zeros(len(combined), int))
    matched_rows = higher_rows[lower_rows < reference_count]
    return np.isin(np.arange(reference_count, len(combined)), matched_rows)


def describe_duplicates(images: Images, group_rows: GroupDuplicates | None) -> list[str]:
    """Return notes on test images that duplicate training images, and on conflicting labels.

    Only a user's split can separate duplicates. Without `group_rows`, only identical files count.
    """
    notes = []
    _, first_rows, content_ids = np.unique(
        images.sha256.astype("S64"), return_index=True, return_inverse=True
    )
    is_test = images.split == TEST
    is_identical = np.isin(content_ids[is_test], content_ids[~is_test])
    if is_identical.any():
        notes.append(f"Test images that are identical to a training image: {is_identical.sum()}.")

    group_ids = group_rows(np.ones_like(is_test)) if group_rows else content_ids
    is_near_duplicate = np.isin(group_ids[is_test], group_ids[~is_test]) & ~is_identical
    if is_near_duplicate.any():
        notes.append(
            f"Test images that are near-copies of a training image: {is_near_duplicate.sum()}."
        )

    original_rows = first_rows[content_ids]
    conflicts = [
        f"{images.path[original_rows[row]]} = {images.path[row]}"
        for row in np.flatnonzero(images.label != images.label[original_rows])
    ]
    if conflicts:
        notes.append(
            "Identical files have different classes, so a label is wrong: "
            f"{format_truncated_list(conflicts, 20)}."
        )
    return notes


def _find_similar_pairs(signatures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the row indices `(2, pairs)` of similar images of one class, the lower index first.

    Hashes with a small Hamming distance have a byte in common, so sorting by each byte rotation
    of the hash makes them neighbors in some order. The thumbnails then confirm each candidate.
    """
    image_count = len(labels)
    hash_bytes = np.ascontiguousarray(signatures[:, :_HASH_BYTES])
    hashes = hash_bytes.view(np.uint64)[:, 0]
    pair_keys = np.empty(0, np.int64)  # lower row * image_count + higher row
    for rotation in range(_HASH_BYTES):
        rotated_bytes = np.ascontiguousarray(np.roll(hash_bytes, -rotation, axis=1))
        order = np.lexsort((rotated_bytes.view(">u8")[:, 0], labels))
        key_batches = [pair_keys]
        for offset in range(1, _SEARCH_WINDOW + 1):
            left, right = order[:-offset], order[offset:]
            distances = np.bitwise_count(hashes[left] ^ hashes[right])
            is_candidate = (distances <= _MAX_HAMMING_DISTANCE) & (labels[left] == labels[right])
            keys = np.minimum(left, right) * image_count + np.maximum(left, right)
            key_batches.append(keys[is_candidate])
        pair_keys = np.unique(np.concatenate(key_batches))
    pairs = np.stack(np.divmod(pair_keys, image_count))
    batches = np.split(pairs, range(_PAIR_BATCH_SIZE, pairs.shape[1], _PAIR_BATCH_SIZE), axis=1)
    return np.hstack([batch[:, _match_thumbnails(*signatures[batch])] for batch in batches])


def _match_thumbnails(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a mask `(pairs,)` of the signature pairs whose RMS difference is small.

    The difference is relative to the lower contrast. Unlike the hash, the thumbnails are sensitive
    to color and brightness.
    """
    lower_std = np.minimum(first[:, _GRAY_SLICE].std(axis=1), second[:, _GRAY_SLICE].std(axis=1))
    contrast = lower_std + _CONTRAST_FLOOR
    squared_errors = np.square(first.astype(np.float32) - second)
    gray_mse = squared_errors[:, _GRAY_SLICE].mean(axis=1)
    color_mse = squared_errors[:, _COLOR_SLICE].mean(axis=1)
    rms_difference = np.sqrt(np.maximum(gray_mse, color_mse))
    return np.asarray(rms_difference <= _MAX_RELATIVE_DIFFERENCE * contrast)


def _label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component in the undirected graph of `edges` `(2, count)`."""
    weights = np.ones(edges.shape[1], bool)
    adjacency = coo_array((weights, tuple(edges)), shape=(node_count, node_count))
    return np.asarray(connected_components(adjacency, directed=False)[1])

"""Assignment of classes to seen, withheld or unseen, and of images to train, validation or test."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gzsl.config.data import DataSettings
from gzsl.datasets.schema import TEST, TRAIN, VALIDATION, Classes, Images
from gzsl.errors import GzslError, format_truncated_list

MIN_SEEN = 3  # two classes to train on and one to validate on
MIN_SEEN_BY_NAME = 2  # with a language model, which needs no class to train on


def make_split(
    images: Images,
    classes: Classes,
    marked: bool,
    settings: DataSettings,
    used_images: Images | None = None,
    min_seen_classes: int = MIN_SEEN,
    group_duplicates: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[Images, Classes, bool]:
    """Fill in `images.split`, `classes.unseen` and `classes.withheld`.

    Args:
        images: The image table. Its `split` column is the user's split, or '' in every row.
        classes: The class table.
        marked: Whether `classes.unseen` comes from the user. If not, the classes that have only
            test images or no images are unseen, and if there are none, some are sampled.
        settings: The seed, and the unseen, test and validation fractions.
        used_images: The images that a reused backbone was fine-tuned with. None of them is sampled
            for testing, and none that trained the backbone is sampled for validation.
        min_seen_classes: The minimum number of seen classes.
        group_duplicates: Maps a row mask to a duplicate group id for each selected row. Sampling
            assigns a group to one split. By default, the groups are identical files.

    Returns:
        The completed image table, the completed class table, and whether the unseen classes were
        sampled at random.

    Raises:
        GzslError: An unseen class has training images, a seen class has none, or too few classes
            or images remain to train and validate on.
    """
    labels = classes.index(images.label)
    split = images.split.copy()
    has_user_split = bool((split != "").any())
    digests = images.sha256.astype("S64")

    def group_identical_files(row_mask: np.ndarray) -> np.ndarray:
        return np.unique(digests[row_mask], return_inverse=True)[1]

    def get_class_mask(row_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the classes that have at least one of the selected rows."""
        return np.bincount(labels[row_mask], minlength=len(classes.name)) > 0

    group_duplicates = group_duplicates or group_identical_files
    group_ids = group_duplicates(np.ones(len(labels), bool))
    was_used, was_trained_on = _find_used_rows(digests, group_ids, used_images)

    # Unseen classes.
    unseen = classes.unseen if marked else ~get_class_mask(split != TEST)
    if conflicting_paths := list(images.path[unseen[labels] & (split == TRAIN)]):
        raise GzslError(
            f"{format_truncated_list(conflicting_paths)} are listed as train, but their class is "
            "marked unseen: list them as test, or mark the class as seen"
        )
    unseen_sampled = (
        not marked
        and not unseen.any()
        and settings.unseen_fraction > 0
        and len(classes.name) > min_seen_classes
    )
    if unseen_sampled:
        unseen = sample_classes(
            classes,
            ~unseen,
            settings.unseen_fraction,
            min_remaining=min_seen_classes,
            seed=str(settings.seed),
            excluded=get_class_mask(was_used),
        )
    seen = ~unseen

    # Test images.
    split[unseen[labels]] = TEST
    if not has_user_split:
        split = _move_random_rows(
            images,
            labels,
            group_ids,
            split,
            source="",
            target=TEST,
            fraction=settings.test_fraction,
            seed=settings.seed,
            excluded=was_used,
        )
        split[split == ""] = TRAIN
    if empty_classes := list(classes.name[seen & ~get_class_mask(split != TEST)]):
        raise GzslError(
            f"the seen classes {format_truncated_list(empty_classes)} have no training images (a "
            "duplicate of another class's test image does not count): add some, or mark them unseen"
        )
    if seen.sum() < min_seen_classes:
        raise GzslError(
            f"only {seen.sum()} classes have training images; {min_seen_classes} are needed: add "
            "training images of more classes"
        )

    # Withheld classes and validation images.
    has_user_validation = get_class_mask(split == VALIDATION)
    withheld = sample_classes(
        classes,
        seen,
        settings.validation_fraction,
        min_remaining=min_seen_classes - 1,
        seed=f"{settings.seed} withheld",
        excluded=get_class_mask(was_trained_on),
    )
    split[withheld[labels] & (split == TRAIN)] = VALIDATION
    # Regroup without the test images, so that none of them connects two other images.
    non_test = split != TEST
    group_ids[non_test] = len(group_ids) + group_duplicates(non_test)
    split = _move_random_rows(
        images,
        labels,
        group_ids,
        split,
        source=TRAIN,
        target=VALIDATION,
        fraction=settings.validation_fraction,
        seed=settings.seed,
        excluded=was_trained_on | has_user_validation[labels],
    )
    withheld = seen & ~get_class_mask(split == TRAIN)
    if used_images is not None and not withheld.any():
        raise GzslError(
            "the backbone in backbone.keep was fine-tuned on every seen class, so none is left to "
            "validate on: set backbone.keep to data/unset"
        )
    training_class_count = (seen & ~withheld).sum()
    has_seen_validation = (get_class_mask(split == VALIDATION) & ~withheld).any()
    needs_class_fold = min_seen_classes > MIN_SEEN_BY_NAME  # a language model needs none
    if training_class_count < min_seen_classes - 1 or (
        needs_class_fold and not has_seen_validation
    ):
        raise GzslError("too few distinct training images to validate on: add more to each class")
    return (
        replace(images, split=split),
        replace(classes, unseen=unseen, withheld=withheld),
        unseen_sampled,
    )


def make_release_split(
    original_images: Images, split_images: Images, classes: Classes, unseen_sampled: bool
) -> Images:
    """Return the split of the released model, in which sampled test images are validation images.

    `original_images` is the input of `make_split`, and the other arguments are its results. Images
    that the user marked as test or unseen remain test images, and so do files identical to them.
    """
    is_user_test = original_images.split == TEST
    if not unseen_sampled:
        is_user_test |= classes.unseen[classes.index(split_images.label)]
    digests = split_images.sha256.astype("S64")
    is_sampled_test = (split_images.split == TEST) & ~np.isin(digests, digests[is_user_test])
    return replace(split_images, split=np.where(is_sampled_test, VALIDATION, split_images.split))


def sample_classes(
    classes: Classes,
    candidates: np.ndarray,
    fraction: float,
    min_remaining: int,
    seed: str,
    excluded: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask `(classes,)` of a random subset of `candidates`.

    The last remaining class with some binary attribute is sampled only if no other candidate is
    available, because that attribute could not be learned without it.

    Args:
        classes: The class table.
        candidates: A mask `(classes,)` of the classes to sample from.
        fraction: The fraction of `candidates` to sample, rounded to at least one class.
        min_remaining: The number of candidates to leave unsampled. It overrides `fraction`.
        seed: Determines the order of the candidates, together with their names.
        excluded: A mask `(classes,)` of candidates that must not be sampled.
    """
    candidate_count = candidates.sum()
    sample_size = min(max(1, round(fraction * candidate_count)), candidate_count - min_remaining)
    is_binary = np.isin(classes.descriptor, (0, 1)).all(axis=0)
    has_attribute = classes.descriptor[:, is_binary] == 1
    remaining_per_attribute = has_attribute[candidates].sum(axis=0)
    order = np.flatnonzero(candidates)[np.argsort(_hash_names(classes.name[candidates], seed))]
    if excluded is not None:
        order = order[~excluded[order]]
    sampled = np.zeros(len(candidates), bool)
    for preserve_attributes in (True, False):
        for index in order[~sampled[order]]:
            if sampled.sum() >= sample_size:
                return sampled
            if preserve_attributes and (remaining_per_attribute[has_attribute[index]] == 1).any():
                continue
            sampled[index] = True
            remaining_per_attribute -= has_attribute[index]
    return sampled


def _find_used_rows(
    digests: np.ndarray, group_ids: np.ndarray, used_images: Images | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the rows that duplicate any of `used_images`, and one of its TRAIN rows."""
    if used_images is None:
        no_rows = np.zeros(len(digests), bool)
        return no_rows, no_rows
    used_digests = used_images.sha256.astype("S64")
    used_groups = group_ids[np.isin(digests, used_digests)]
    trained_groups = group_ids[np.isin(digests, used_digests[used_images.split == TRAIN])]
    return np.isin(group_ids, used_groups), np.isin(group_ids, trained_groups)


def _hash_names(names: np.ndarray, seed: str) -> np.ndarray:
    """Return a pseudorandom uint64 per name, which depends only on that name and `seed`."""
    digests = (hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8")


def _move_random_rows(
    images: Images,
    labels: np.ndarray,
    group_ids: np.ndarray,
    split: np.ndarray,
    *,
    source: str,
    target: str,
    fraction: float,
    seed: int,
    excluded: np.ndarray,
) -> np.ndarray:
    """Return `split` with each `source` row moved to `target` with probability `fraction`.

    The hash of an image's path decides, so adding images reassigns no existing one, except to keep
    at least one image of each class in both splits. A duplicate group follows its most probable
    original: the largest image, and among those the shortest path. Rows in the mask `excluded` are
    not sampled.
    """
    split = split.copy()

    def move_duplicates() -> None:
        split[(split == source) & np.isin(group_ids, group_ids[split == target])] = target

    move_duplicates()
    source_rows = np.flatnonzero(split == source)
    path_lengths = np.array([len(path) for path in images.path[source_rows]])
    source_rows = source_rows[np.lexsort((path_lengths, -images.side[source_rows]))]
    originals = source_rows[np.unique(group_ids[source_rows], return_index=True)[1]]

    uniform_values = np.zeros(len(split))
    uniform_values[originals] = _hash_names(images.path[originals], f"{seed} {target}") / 2**64
    originals = originals[np.lexsort((uniform_values[originals], labels[originals]))]
    class_boundaries = np.flatnonzero(np.diff(labels[originals])) + 1
    min_move_count = int(fraction > 0)
    for class_rows in np.split(originals, class_boundaries):
        eligible_rows = class_rows[~excluded[class_rows]]
        sampled_count = (uniform_values[eligible_rows] < fraction).sum()
        move_count = min(max(sampled_count, min_move_count), len(class_rows) - 1)
        split[eligible_rows[:move_count]] = target
    move_duplicates()
    return split

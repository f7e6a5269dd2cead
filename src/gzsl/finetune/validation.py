"""Validation of a backbone by the Gaussian model, on a fixed sample with withheld classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.datasets.sampling import draw_within_class_ranks
from gzsl.datasets.schema import TEST, VALIDATION, Classes, Images
from gzsl.datasets.shards import Samples, read_features
from gzsl.encoders.base import Encoder
from gzsl.encoders.cache import FeatureCache
from gzsl.encoders.shard_extraction import extract_shards
from gzsl.finetune.weight_averaging import PRETRAINED
from gzsl.metrics.accuracy import SeenUnseenMargins
from gzsl.model_selection.folds import Fold, make_folds
from gzsl.model_selection.search import compute_fold_margins, search_hyperparameters
from gzsl.runtime import distributed
from gzsl.runtime.checkpoint import ResumeDir
from gzsl.runtime.device import Runtime


@dataclass(frozen=True)
class SampleSize:
    """Upper limits on the size of a validation sample."""

    train_images: int  # per class, to fit the Gaussian model
    tuned_validation_images: int  # per class that the backbone is trained on
    withheld_validation_images: int  # per class that is withheld from training
    max_classes: tuple[int, int] | None = None  # (tuned, withheld)


# Fewer training images would favor the tuned weights, which also learned from the other images.
FULL_SAMPLE_SIZE = SampleSize(
    train_images=24, tuned_validation_images=6, withheld_validation_images=24
)
TRIAL_SAMPLE_SIZE = SampleSize(
    train_images=5, tuned_validation_images=2, withheld_validation_images=10, max_classes=(60, 15)
)


class BackboneValidator:
    """Scores backbones on one sample of non-test images, with the withheld classes as unseen.

    Args:
        images: The image table with its split.
        classes: The class table.
        features_directory: The pretrained backbone's feature shards for `images`.
        sample_size: The limits on the sample.
        runtime: The device, precision and worker count.
        work_directory: The directory for features and search results, which a rerun reuses.
        cache: The feature cache, if enabled.

    Attributes:
        sample: The sampled rows of `images`.
        pretrained_fold: The sample's pretrained features, as a fold.
    """

    def __init__(
        self,
        images: Images,
        classes: Classes,
        features_directory: Path,
        sample_size: SampleSize,
        runtime: Runtime,
        work_directory: Path,
        cache: FeatureCache | None,
    ) -> None:
        self._runtime = runtime
        self._work_directory = work_directory
        self._cache = cache
        self._classes = classes.select_rows(_sample_class_mask(classes, sample_size))
        class_names = set(self._classes.name)
        in_sampled_class = [name in class_names for name in images.label]
        rows = np.flatnonzero((images.split != TEST) & in_sampled_class)
        labels = self._classes.index(images.label[rows])
        is_validation = images.split[rows] == VALIDATION

        validation_limits = np.where(
            self._classes.withheld[labels],
            sample_size.withheld_validation_images,
            sample_size.tuned_validation_images,
        )
        limits = np.where(is_validation, validation_limits, sample_size.train_images)
        strata = 2 * labels + is_validation  # one for each class and split
        is_selected = draw_within_class_ranks(strata, np.random.default_rng(0)) < limits

        sample_mask = np.isin(np.arange(len(images.path)), rows[is_selected])
        self.sample = images.select_rows(sample_mask)
        self._labels = labels[is_selected]
        self._is_validation = is_validation[is_selected]
        pretrained_features = read_features(features_directory, images, sample_mask)
        self.pretrained_fold = self._build_fold(pretrained_features)

    def compute_pretrained_margins(self) -> SeenUnseenMargins:
        """Return the validation margins of the pretrained backbone, from its stored features."""
        return self._evaluate_fold(PRETRAINED, self.pretrained_fold)

    def compute_margins(self, name: str, backbone: Encoder) -> SeenUnseenMargins:
        """Extract the sample with `backbone`, and return its validation margins.

        `name` identifies the results in the work directory, so each backbone needs its own.
        """
        shard_directory = self._work_directory / f"{name} features"
        extract_shards(backbone, self.sample, shard_directory, self._runtime, self._cache)
        all_rows = np.ones(len(self._labels), bool)
        features = read_features(shard_directory, self.sample, all_rows)
        return self._evaluate_fold(name, self._build_fold(features))

    def _build_fold(self, features: np.ndarray) -> Fold:
        samples = Samples(features, self._labels, self._is_validation)
        return make_folds(samples, self._classes, 1)[0]

    def _evaluate_fold(self, name: str, fold: Fold) -> SeenUnseenMargins:
        """Return the margins of the Gaussian model, with hyperparameters searched on `fold`."""

        def search_and_score() -> SeenUnseenMargins:
            resume_directory = ResumeDir(self._work_directory / f"{name} hyperparameters")
            hyperparameters = search_hyperparameters([fold], resume_directory)
            gaussian = GaussianStatistics(fold.task).fit(hyperparameters, for_sampling=False)
            return compute_fold_margins(gaussian, fold)

        return distributed.compute_and_broadcast(search_and_score)


def _sample_class_mask(classes: Classes, sample_size: SampleSize) -> np.ndarray:
    """Return a mask `(classes,)` of seen classes, subsampled to `sample_size.max_classes`."""
    mask = ~classes.unseen
    if sample_size.max_classes is not None:
        groups = classes.withheld[mask].astype(int)  # 0 for tuned, 1 for withheld
        ranks = draw_within_class_ranks(groups, np.random.default_rng(0))
        mask[~classes.unseen] = ranks < np.array(sample_size.max_classes)[groups]
    return mask

"""The stage `cross_validate`: reference scores for the estimate and the report."""

from gzsl.datasets.backbone_files import BACKBONE
from gzsl.datasets.schema import Classes
from gzsl.datasets.shards import is_tuned
from gzsl.evaluation.cross_validation import MIN_FOLDS, cross_validate
from gzsl.io.files import atomic_directory
from gzsl.model_selection.folds import read_problems
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext


def cross_validate_gaussian_model(context: StageContext) -> None:
    """Cross-validate the Gaussian model over all seen classes.

    It uses the pretrained features, because a tuned backbone was trained on most folds' classes.
    """
    images = context.read_images(paths.IMAGES)
    classes = Classes.read(context.resolve(paths.DESCRIBED))
    max_folds = context.params.hybrid.folds
    feature_directories = context.resolve_all(
        paths.FEATURES_OF | {BACKBONE: paths.PRETRAINED_FEATURES}
    )
    problems = read_problems(feature_directories, images, classes, max(max_folds, MIN_FOLDS))
    result = cross_validate(problems, max_folds, is_tuned(context.resolve(paths.TUNED_FEATURES)))
    with atomic_directory(context.resolve(paths.CROSS_VALIDATION)) as temp_directory:
        result.write(temp_directory)

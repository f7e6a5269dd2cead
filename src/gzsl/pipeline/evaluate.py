"""The stage `evaluate`: predictions and metrics on the test images."""

from gzsl.classifiers.linear import LinearHead
from gzsl.datasets.schema import TEST, ZERO_SHOT, Classes, compute_fingerprints
from gzsl.datasets.shards import filter_shard_directories, read_features
from gzsl.ensemble.fold_scores import FoldScores
from gzsl.evaluation.cross_validation import CrossValidation, find_estimate_requirements
from gzsl.evaluation.estimate import estimate_test_metrics
from gzsl.io.files import atomic_write, write_curve, write_json
from gzsl.io.parquet import write_parquet
from gzsl.log import logger
from gzsl.model.evaluation import evaluate_model, format_metrics
from gzsl.model.model import Model
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext


def evaluate_test_images(context: StageContext) -> None:
    """Score the test images, and estimate the same metrics from the folds."""
    images = context.read_images(paths.IMAGES)
    classes = Classes.read(context.resolve(paths.DESCRIBED))
    is_test = images.split == TEST
    feature_directories = filter_shard_directories(context.resolve_all(paths.FEATURES_OF))
    features = {
        name: read_features(directory, images, is_test)
        for name, directory in feature_directories.items()
    }
    model = Model.load(context.resolve(paths.EVALUATED))
    baseline = LinearHead.load(context.resolve(paths.BASELINE))
    result = evaluate_model(model, baseline, images, features, classes.text.get(ZERO_SHOT))

    fold_scores = FoldScores.read(context.resolve(paths.FOLDS))
    cross_validation = CrossValidation.read(context.resolve(paths.CROSS_VALIDATION))
    metrics = result.figures | {
        "validation": estimate_test_metrics(fold_scores, cross_validation, images, classes),
        "fold_accuracy": fold_scores.compute_accuracy(),
    }
    requirements = find_estimate_requirements(classes.index(images.label[~is_test]))
    details = result.details | {"estimate_requirements": requirements}

    with atomic_write(context.resolve(paths.PREDICTIONS)) as temp_path:
        write_parquet(temp_path, result.predictions, {})
    write_curve(context.resolve(paths.SEEN_UNSEEN_CURVE), result.curve, ["U", "S", "offset"])
    write_json(context.resolve(paths.DETAILS), details)
    write_json(context.resolve(paths.FINGERPRINTS), compute_fingerprints(images, classes))
    write_json(context.resolve(paths.METRICS), metrics)
    logger.info(format_metrics(metrics))

"""Assembly of a calibrated model and its Gaussian baseline from trained hybrids."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gzsl.classifiers.linear import LinearHead
from gzsl.config.synthesize import SynthesisSettings
from gzsl.config.train_classifier import ClassifierSettings
from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE
from gzsl.ensemble.class_size import estimate_bias_slope
from gzsl.ensemble.few_classes import fit_weights_on_image_folds
from gzsl.ensemble.fold_scores import FoldScores
from gzsl.ensemble.heads import (
    FitRecord,
    HeadConfig,
    UncalibratedClassifier,
    build_fit_record,
    calibrate_head,
    fit_baseline,
    fit_classifier,
)
from gzsl.ensemble.members import EncoderMember, build_ensemble_head
from gzsl.ensemble.selection import fit_ensemble
from gzsl.ensemble.weights import EnsembleWeights, FoldMembers, build_text_members
from gzsl.hybrid.serialization import Hybrids
from gzsl.hybrid.synthesis import Synthetic
from gzsl.incremental.few_shot import refit_few_shot_classes
from gzsl.inference.ood import ExemplarStore
from gzsl.model.model import Model
from gzsl.model_selection.folds import Problem
from gzsl.runtime.checkpoint import NO_RESUME, ResumeDir


@dataclass(frozen=True)
class FitResult:
    """A fitted model, with its baseline and its validation results."""

    model: Model  # without encoders, so it classifies only features
    baseline: LinearHead  # for the embedding of the model's Gaussians
    record: FitRecord
    folds: FoldScores  # the model's, on the fitting folds whose classes fine-tuning excluded


def fit_model(
    problems: Mapping[str, Problem],
    hybrids: Mapping[str, Hybrids],
    synthetic: Mapping[str, Synthetic],
    synthesis: SynthesisSettings,
    settings: ClassifierSettings,
    seed: int,
    resume: ResumeDir = NO_RESUME,
) -> FitResult:
    """Fit a classifier for each encoder, and combine the classifiers into a calibrated model.

    `problems`, `hybrids` and the unseen classes' `synthetic` features are by encoder. A single
    classifier is calibrated by an offset and a temperature. With a language model, ensemble weights
    combine and calibrate all members. `resume` holds the checkpoints of an interrupted call.
    """
    is_closed_form = not hybrids[BACKBONE].fold_models
    classifiers = {}
    baselines = {}
    for name, problem in problems.items():
        gaussian = hybrids[name].final.gaussian
        baselines[name] = fit_baseline(problem, gaussian)
        if is_closed_form:
            size_bias = estimate_bias_slope(gaussian, problem.task)
            hyperparameters = {"share": 0.0, "size_bias": size_bias}
            classifiers[name] = replace(baselines[name], chosen=hyperparameters)
        else:
            classifiers[name] = fit_classifier(
                problem, hybrids[name], synthetic[name], synthesis, settings, seed, resume / name
            )

    classes = problems[BACKBONE].classes
    if LANGUAGE in problems:
        ensemble, scores = _fit_ensemble_on_folds(classifiers, problems)
        encoder_names = [name for name in problems if name in ensemble.weights]
        if is_closed_form:
            baseline_ensemble = ensemble
            baseline_scores = scores
        else:
            baseline_ensemble, baseline_scores = _fit_ensemble_on_folds(
                baselines, problems, encoder_names
            )
        record = build_fit_record(_collect_hyperparameters(ensemble, classifiers), scores)
        baseline_hyperparameters = _collect_hyperparameters(baseline_ensemble, baselines)
        baseline_record = build_fit_record(baseline_hyperparameters, baseline_scores)
        heads = {name: classifiers[name].head for name in encoder_names}
        baseline_heads = {name: baselines[name].head for name in encoder_names}
        baseline = build_ensemble_head(baseline_heads, baseline_ensemble, classes)
        calibration = {}
    else:
        ensemble = None
        problem = problems[BACKBONE]
        gaussian = hybrids[BACKBONE].final.gaussian
        head, record, scores = calibrate_head(classifiers[BACKBONE], problem, gaussian)
        baseline, baseline_record, _ = calibrate_head(baselines[BACKBONE], problem, gaussian)
        heads = {BACKBONE: head}
        calibration = {key: record["chosen"][key] for key in ("offset", "temperature")}

    members = {}
    for name, head in heads.items():
        config = HeadConfig(
            seed=seed,
            synthesize=synthesis,
            train_classifier=settings,
            **(calibration | classifiers[name].chosen),
        )
        members[name] = EncoderMember(hybrids[name].final, head, config)
    features = {name: problems[name].task.features for name in members}
    labels = problems[BACKBONE].task.labels
    is_tuned = any(problems[name].tuned for name in members)
    exemplars = ExemplarStore.from_features(features, labels, classes, is_tuned)
    model = Model(classes, members, ensemble, memory=exemplars)
    if not is_closed_form:  # a closed-form head already corrects for class sizes
        tasks = {name: problem.task for name, problem in problems.items()}
        model = refit_few_shot_classes(model, tasks)
    return FitResult(model, baseline, record | {"baseline": baseline_record}, scores)


def _fit_ensemble_on_folds(
    classifiers: Mapping[str, UncalibratedClassifier],
    problems: Mapping[str, Problem],
    encoder_names: list[str] | None = None,
) -> tuple[EnsembleWeights, FoldScores]:
    """Return the weights of `classifiers` and the text members, and their out-of-fold scores.

    `encoder_names` are the encoders to include. If it is None, validation selects them.
    """
    language_problem = problems[LANGUAGE]
    folds: list[FoldMembers] = []
    for index, fold in enumerate(language_problem.fitting_folds):
        encoder_members = {
            name: classifier.folds[index]
            for name, classifier in classifiers.items()
            if index < len(classifier.folds)
        }
        folds.append(encoder_members | build_text_members(fold))
    if language_problem.image_folds is not None:
        tasks = {name: problem.task for name, problem in problems.items()}
        ensemble = fit_weights_on_image_folds(folds, tasks)
    else:
        ensemble = fit_ensemble(folds, encoder_names)
    complete_folds = [fold for fold in folds if ensemble.weights.keys() <= fold.keys()]
    scores = [FoldScores.from_classifier(ensemble.classifier(fold)) for fold in complete_folds]
    return ensemble, FoldScores.pool(scores)


def _collect_hyperparameters(
    ensemble: EnsembleWeights, classifiers: Mapping[str, UncalibratedClassifier]
) -> dict[str, float]:
    """Return the ensemble weights and each member's hyperparameters, by their report labels."""
    values = {"seen offset": ensemble.offset}
    for name, (unseen_weight, seen_weight) in ensemble.weights.items():
        values[f"{name}: weight for unseen"] = unseen_weight
        values[f"{name}: weight for seen"] = seen_weight
        if name in classifiers:
            values |= {f"{name}: {key}": value for key, value in classifiers[name].chosen.items()}
    return values

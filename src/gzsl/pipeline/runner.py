"""Running the whole pipeline in one process, without DVC."""

from collections.abc import Callable
from pathlib import Path

from gzsl.config.params import Params
from gzsl.errors import GzslError
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.cross_validate import cross_validate_gaussian_model
from gzsl.pipeline.demo import draw_demo_dataset
from gzsl.pipeline.describe import describe_classes
from gzsl.pipeline.evaluate import evaluate_test_images
from gzsl.pipeline.extract import extract_pretrained_features, extract_tuned_features
from gzsl.pipeline.extract_language import extract_language_features
from gzsl.pipeline.extract_unlabelled import extract_unlabelled_features
from gzsl.pipeline.finetune_highres import finetune_high_resolution
from gzsl.pipeline.release import release_model
from gzsl.pipeline.report import write_report
from gzsl.pipeline.split import split_dataset
from gzsl.pipeline.survey import survey_inputs
from gzsl.pipeline.synthesize import synthesize_features
from gzsl.pipeline.train_classifier import train_classifier
from gzsl.pipeline.train_hybrid import train_hybrid_models
from gzsl.pipeline.train_lowres import train_low_resolution

# By name in dvc.yaml, in topological order.
STAGE_FUNCTIONS: dict[str, Callable[[StageContext], None]] = {
    "demo": draw_demo_dataset,
    "survey": survey_inputs,
    "split": split_dataset,
    "extract@pretrained": extract_pretrained_features,
    "extract_language": extract_language_features,
    "describe": describe_classes,
    "train_lowres": train_low_resolution,
    "finetune_highres": finetune_high_resolution,
    "extract@tuned": extract_tuned_features,
    "extract_unlabelled": extract_unlabelled_features,
    "cross_validate": cross_validate_gaussian_model,
    "train_hybrid": train_hybrid_models,
    "synthesize": synthesize_features,
    "train_classifier": train_classifier,
    "release": release_model,
    "evaluate": evaluate_test_images,
    "report": write_report,
}


def run_pipeline(params: Params, project_directory: Path) -> None:
    """Run every stage in this process, and write the same outputs as `dvc repro`.

    Every call runs every stage; only the feature cache is reused.

    Args:
        params: The validated parameters.
        project_directory: The base of data/, models/ and results/, and of the relative paths in
            `params`. It is created if necessary, and earlier outputs in it are replaced.

    Raises:
        GzslError: `params` asks for several processes, or a stage rejects its input.
    """
    if params.runtime.processes * params.runtime.nodes > 1:
        raise GzslError(
            f"runtime.processes is {params.runtime.processes} and runtime.nodes is "
            f"{params.runtime.nodes}, but run_pipeline uses one process: set both to 1, "
            "or use `dvc repro`"
        )
    project_directory.mkdir(parents=True, exist_ok=True)
    context = StageContext(params, project_directory, project_directory.resolve())
    for run_stage in STAGE_FUNCTIONS.values():
        run_stage(context)

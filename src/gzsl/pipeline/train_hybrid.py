"""The stage `train_hybrid`: the generator, critic and embedding of each encoder."""

from gzsl.datasets.backbone_files import BACKBONE
from gzsl.datasets.schema import Classes
from gzsl.hybrid.trainer import train_hybrids
from gzsl.io.files import atomic_directory, write_curve
from gzsl.log import logger
from gzsl.model_selection.folds import read_problems
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.runtime.checkpoint import ResumeDir
from gzsl.runtime.device import Runtime


def train_hybrid_models(context: StageContext) -> None:
    """Train each encoder's hybrid model on all seen classes, and on each fold.

    Raises:
        GzslError: Training diverges.
    """
    params = context.params
    classes = Classes.read(context.resolve(paths.DESCRIBED))
    runtime = Runtime.from_settings(params.runtime)
    images = context.read_images(paths.IMAGES)
    problems = read_problems(
        context.resolve_all(paths.FEATURES_OF), images, classes, params.hybrid.folds
    )
    with context.open_resume_directory("train_hybrid") as resume_directory:
        hybrids = {}
        curves = {}
        for name, problem in problems.items():
            hybrids[name], curves[name] = train_hybrids(
                problem, params.hybrid, params.seed, runtime, ResumeDir(resume_directory / name)
            )
        with atomic_directory(context.resolve(paths.HYBRID)) as temp_directory:
            for name, encoder_hybrids in hybrids.items():
                encoder_hybrids.save(temp_directory / name)
        if not hybrids[BACKBONE].fold_models:
            logger.info(
                "the seen classes are few, so the model is closed-form: no network is trained"
            )
        curve = curves[BACKBONE]
        column_names = list(curve[0]) if curve else ["step", "loss"]
        write_curve(context.resolve(paths.HYBRID_CURVE), curve, column_names)

"""The stage `release`: the model for deployment."""

from gzsl.datasets.schema import Classes
from gzsl.model.model import Model
from gzsl.model.release import get_released_classes
from gzsl.model.serialization import write_model
from gzsl.model.training import train_model
from gzsl.model_selection.folds import read_problems
from gzsl.pipeline.assembly import assemble_model
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.runtime.checkpoint import ResumeDir


def release_model(context: StageContext) -> None:
    """Refit the model with the test images that gzsl drew, but not those that the user marked.

    If gzsl drew none, the released model is a copy of the evaluated one.
    """
    params = context.params
    images = context.read_images(paths.RELEASED_IMAGES)
    output_directory = context.resolve(paths.MODEL)
    if (images.split == context.read_images(paths.IMAGES).split).all():
        write_model(Model.load(context.resolve(paths.EVALUATED)), output_directory, overwrite=True)
        return
    classes = get_released_classes(Classes.read(context.resolve(paths.DESCRIBED)), images)
    problems = read_problems(
        context.resolve_all(paths.FEATURES_OF), images, classes, params.hybrid.folds
    )
    with context.open_resume_directory("release") as resume_directory:
        model = train_model(problems, params, ResumeDir(resume_directory)).model
        write_model(assemble_model(context, model, images), output_directory, overwrite=True)

"""The stage `train_classifier`: the evaluated model and its Gaussian baseline."""

from gzsl.datasets.schema import Classes
from gzsl.ensemble.heads import get_max_rows_per_class
from gzsl.hybrid.serialization import Hybrids
from gzsl.hybrid.synthesis import limit_rows_per_class, read_synthetic
from gzsl.io.files import atomic_write, write_json
from gzsl.model.assembly import fit_model
from gzsl.model.serialization import write_model
from gzsl.model_selection.folds import read_problems
from gzsl.pipeline.assembly import assemble_model
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import read_skip_reason
from gzsl.runtime.checkpoint import ResumeDir


def train_classifier(context: StageContext) -> None:
    """Fit and calibrate the classifier and the baseline, without the test images.

    Raises:
        GzslError: Training diverges.
    """
    params = context.params
    images = context.read_images(paths.IMAGES)
    classes = Classes.read(context.resolve(paths.DESCRIBED))
    # Subsample first, so that the full synthetic file and the real features are never both loaded.
    max_rows = get_max_rows_per_class(params.train_classifier, len(classes.name))
    synthetic = {
        name: limit_rows_per_class(read_synthetic(path, classes), max_rows)
        for name, path in context.resolve_all(paths.SYNTHETIC_OF).items()
        if read_skip_reason(path) is None
    }
    problems = read_problems(
        context.resolve_all(paths.FEATURES_OF), images, classes, params.hybrid.folds
    )
    hybrids = {name: Hybrids.load(context.resolve(paths.HYBRID) / name) for name in problems}
    with context.open_resume_directory("train_classifier") as resume_directory:
        result = fit_model(
            problems,
            hybrids,
            synthetic,
            params.synthesize,
            params.train_classifier,
            params.seed,
            ResumeDir(resume_directory),
        )
        model = assemble_model(context, result.model, images)
        write_model(model, context.resolve(paths.EVALUATED), overwrite=True)
        with atomic_write(context.resolve(paths.BASELINE)) as temp_path:
            result.baseline.save(temp_path)
        with atomic_write(context.resolve(paths.FOLDS)) as temp_path:
            result.folds.write(temp_path)
        write_json(context.resolve(paths.CALIBRATION), result.record)

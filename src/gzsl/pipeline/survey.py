"""The stage `survey`: the changes to the inputs that DVC's hashes miss."""

from gzsl.datasets.survey import survey_dataset
from gzsl.io.files import write_json
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext


def survey_inputs(context: StageContext) -> None:
    """Record empty class directories, files behind symbolic links, and a local language model.

    DVC runs this stage every time, and later stages only if its output has changed.

    Raises:
        GzslError: An empty class directory of the previous survey is missing.
    """
    params = context.params
    survey_path = context.resolve(paths.SURVEY)
    survey = survey_dataset(
        params.data.path,
        params.data.unlabelled,
        params.language.model,
        context.workspace,
        survey_path,
    )
    write_json(survey_path, survey)

"""The stage `demo`: the built-in dataset."""

from gzsl.config.data import DEMO_DIRECTORY
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason, write_skip_marker


def draw_demo_dataset(context: StageContext) -> None:
    """Draw the built-in letters, unless data.path or data.features names another dataset."""
    params = context.params
    output_directory = context.resolve(DEMO_DIRECTORY)
    dataset_path = context.resolve(params.data.features or params.data.path)
    if not dataset_path.resolve().is_relative_to(output_directory.resolve()):
        write_skip_marker(output_directory, SkipReason.USER_DATASET)
        return

    from gzsl.datasets.demo import render_demo_dataset  # imports matplotlib

    render_demo_dataset(
        output_directory, params.demo.images_per_class, params.demo.size, params.data.seed
    )

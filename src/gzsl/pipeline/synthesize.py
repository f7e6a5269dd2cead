"""The stage `synthesize`: generated features of the unseen classes."""

from gzsl.datasets.schema import Classes
from gzsl.hybrid.serialization import FINAL_FILE, load_hybrid
from gzsl.hybrid.synthesis import synthesize_unseen, write_synthetic
from gzsl.io.files import atomic_write
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import SkipReason, write_skip_marker


def synthesize_features(context: StageContext) -> None:
    """Sample features of the unseen classes from each encoder's hybrid model."""
    params = context.params
    classes = Classes.read(context.resolve(paths.DESCRIBED))
    for name, output_path in context.resolve_all(paths.SYNTHETIC_OF).items():
        hybrid_directory = context.resolve(paths.HYBRID) / name
        if not hybrid_directory.is_dir():
            write_skip_marker(output_path, SkipReason.NO_LANGUAGE_MODEL)
            continue
        hybrid = load_hybrid(hybrid_directory / FINAL_FILE)
        synthetic = synthesize_unseen(hybrid, classes, params.synthesize, params.seed)
        with atomic_write(output_path) as temp_path:
            write_synthetic(temp_path, synthetic, classes, hybrid)

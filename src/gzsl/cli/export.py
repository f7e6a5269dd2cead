"""Write this project's features and splits as xlsa17 .mat files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gzsl.errors import GzslError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="a new or empty directory")
    parser.add_argument(
        "--features", type=Path, default=Path("data/features/tuned"), help="default: %(default)s"
    )
    parser.add_argument(
        "--split", type=Path, default=Path("data/split"), help="default: %(default)s"
    )


def run_command(args: Namespace) -> None:
    import numpy as np

    from gzsl.datasets import schema, shards
    from gzsl.datasets.readers import xlsa
    from gzsl.io.files import require_empty_directory
    from gzsl.io.pipeline_outputs import require_outside_pipeline

    require_empty_directory(args.output)
    require_outside_pipeline(args.output)
    for directory in (args.features, args.split):
        if not directory.is_dir():
            raise GzslError(f"the directory {directory} is missing: run `dvc repro` here first")
    images = schema.Images.read(args.split / schema.IMAGES_FILE)
    classes = schema.Classes.read(args.split / schema.CLASSES_FILE)
    if not classes.descriptor.size:  # without attributes, export the text embeddings
        classes = schema.Classes.read(args.split.with_name(schema.DESCRIBED_FILE))
    all_rows = np.ones(len(images.path), bool)
    features = shards.read_features(args.features, images, all_rows)
    xlsa.export_xlsa(args.output, images, classes, features)

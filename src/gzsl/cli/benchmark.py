"""Create the dataset directory of a published benchmark, with its xlsa17 split."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gzsl.io.pipeline_outputs import require_outside_pipeline
from gzsl.log import logger


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", choices=("cub", "awa2", "sun", "flowers"))
    parser.add_argument("output", type=Path, help="a new or empty directory")
    parser.add_argument(
        "--downloads",
        type=Path,
        help="directory of the archives or their extracted files; default: a cache",
    )


def run_command(args: Namespace) -> None:
    from gzsl.datasets.benchmarks import prepare_benchmark

    require_outside_pipeline(args.output)
    prepare_benchmark(args.name, args.output, args.downloads)
    logger.info(f"done: set data.path to {args.output.absolute()}")

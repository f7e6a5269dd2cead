"""Write a copy of a model that is adapted to unlabelled images."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gzsl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("images", type=Path, nargs="+", metavar="FOLDER")
    options.add_runtime_arguments(parser)
    options.add_output_arguments(parser)


def run_command(args: Namespace) -> None:
    options.run_edit(args, lambda model: model.adapt(args.images))

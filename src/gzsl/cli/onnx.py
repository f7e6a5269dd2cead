"""Export a model as one ONNX graph, which runs without torch or gzsl."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gzsl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="such as model.onnx"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an edited or unrelated file"
    )
    options.add_shares_argument(parser)


def run_command(args: Namespace) -> None:
    model = options.load_model(args)
    model.onnx(args.output, args.shares, args.overwrite)

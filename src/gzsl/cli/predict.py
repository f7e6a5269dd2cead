"""Classify images. The exit status is 1 if any image is unreadable."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from gzsl.cli import options
from gzsl.errors import GzslError

_FORMATS = ("csv", "jsonl", "parquet")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument(
        "-k",
        "--top",
        "--top-k",
        type=_parse_positive_int,
        default=1,
        metavar="K",
        help="number of classes to list for each image",
    )
    parser.add_argument(
        "--among",
        action="append",
        metavar="CLASS",
        help="all, seen or unseen; or a class name, repeated for each candidate class",
    )
    options.add_shares_argument(parser)
    parser.add_argument(
        "--explain",
        type=_parse_positive_int,
        default=0,
        metavar="N",
        help="list N reasons for each prediction",
    )
    parser.add_argument(
        "--format", choices=_FORMATS, help="default: from the suffix of --output, or csv"
    )
    parser.add_argument("-o", "--output", type=Path, help="default: standard output")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an edited or unrelated file"
    )
    options.add_runtime_arguments(parser)


def run_command(args: Namespace) -> None:
    from gzsl.inference import prediction_stream, writers

    suffix = args.output.suffix.lower().lstrip(".") if args.output else "csv"
    if args.format is None and suffix not in _FORMATS:
        raise GzslError(
            f"cannot infer the format of --output {args.output}: use the suffix .csv, .jsonl or "
            ".parquet, or pass --format"
        )
    output_format = args.format or suffix
    model = options.load_model(args)
    among = args.among or ["all"]
    if among in (["all"], ["seen"], ["unseen"]):
        among = among[0]
    predictions = prediction_stream.Predictions(
        model, args.images, args.top, among, args.explain, args.shares
    )
    columns = predictions.columns
    if args.output is None:
        writers.write_predictions(predictions, columns, output_format, sys.stdout.buffer)
    else:
        writers.save_predictions(predictions, columns, output_format, args.output, args.overwrite)
    if predictions.failures:
        sys.exit(f"error: {predictions.failures} of the files could not be read")


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)

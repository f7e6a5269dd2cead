"""Write a copy of a model without the given classes."""

from argparse import ArgumentParser, Namespace

from gzsl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("names", nargs="+", metavar="CLASS")
    options.add_output_arguments(parser)


def run_command(args: Namespace) -> None:
    options.run_edit(args, lambda model: model.remove_classes(args.names))

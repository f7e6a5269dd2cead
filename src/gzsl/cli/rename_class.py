"""Write a copy of a model with one class renamed. Scores are unchanged."""

from argparse import ArgumentParser, Namespace

from gzsl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("old_name", metavar="OLD")
    parser.add_argument("new_name", metavar="NAME")
    options.add_output_arguments(parser)


def run_command(args: Namespace) -> None:
    options.run_edit(args, lambda model: model.rename_class(args.old_name, args.new_name))

"""Write a copy of a model with new classes, defined by their names or descriptors."""

from argparse import ArgumentParser, Namespace

from gzsl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_argument(parser)
    options.add_class_table_arguments(parser)
    options.add_output_arguments(parser)


def run_command(args: Namespace) -> None:
    options.run_edit(args, lambda model: model.add_classes(options.get_class_rows(args, model)))

"""The `gzsl` command.

Each subcommand is a module with `add_arguments` and `run_command`, whose docstring is its help
text. It imports its dependencies inside `run_command`, so that --help does not load torch.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from gzsl.cli import (
    adapt,
    add_class,
    add_images,
    benchmark,
    check,
    compare,
    describe_class,
    export,
    init,
    onnx,
    predict,
    remove_class,
    rename_class,
)
from gzsl.errors import exit_on_user_error
from gzsl.runtime.startup import set_up_process

_EDIT_COMMANDS = (adapt, add_images, add_class, describe_class, remove_class, rename_class)
_COMMANDS = (predict, *_EDIT_COMMANDS, onnx, check, compare, export, benchmark, init)
_SIGPIPE_EXIT_STATUS = 141  # 128 + SIGPIPE, as a shell reports it


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gzsl", description="Generalized zero-shot image classification."
    )
    parser.add_argument("--version", action="version", version=f"gzsl {version('gzsl')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.set_defaults(run_command=module.run_command)
        module.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line `argv`, by default `sys.argv[1:]`. Raise `SystemExit` on failure."""
    args = _build_parser().parse_args(argv)
    set_up_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale may be unable to encode class names
    with exit_on_user_error():
        try:
            args.run_command(args)
        except BrokenPipeError:
            # The reader, such as `head`, closed the pipe. Prevent a second error at the last flush.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_SIGPIPE_EXIT_STATUS)

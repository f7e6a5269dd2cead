"""Tabulate this project's committed run and DVC experiments, ranked by validation H."""

import sys
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=("markdown", "latex", "csv"), default="markdown")
    parser.add_argument(
        "--all-commits", action="store_true", help="include the experiments of all commits"
    )
    parser.add_argument(
        "--against", metavar="NAME", help="the baseline experiment or branch for differences"
    )
    parser.add_argument(
        "--columns", default="", help="comma-separated default columns, params or metrics"
    )


def run_command(args: Namespace) -> None:
    from gzsl.report.comparison import compare_experiments
    from gzsl.report.experiments import read_experiments
    from gzsl.report.formats import FORMATS

    columns = [name.strip() for name in args.columns.split(",") if name.strip()]
    experiments = read_experiments(args.all_commits)
    table = compare_experiments(
        experiments, columns, args.against, for_paper=args.format == "latex"
    )
    sys.stdout.write(FORMATS[args.format](table))

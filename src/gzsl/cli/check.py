"""Validate a dataset directory, and print how it would be split."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--classes", type=Path, help="overrides data.classes")
    parser.add_argument("--ignore", nargs="+", metavar="COLUMN", help="overrides data.ignore")
    parser.add_argument(
        "--columns", nargs="+", metavar="COLUMN=READING", default=[], help="overrides data.columns"
    )


def run_command(args: Namespace) -> None:
    from gzsl.config.data import DataSettings
    from gzsl.config.defaults import read_defaults
    from gzsl.config.language import LanguageSettings
    from gzsl.config.schema import Section, apply_overrides, validate_config
    from gzsl.datasets.loader import load_dataset
    from gzsl.io.files import UNSET

    class CheckSettings(Section):
        data: DataSettings
        language: LanguageSettings

    defaults = read_defaults()
    sections = {name: defaults[name] for name in CheckSettings.model_fields}
    if Path("stages/split.py").is_file():
        # A project has its own copy of the code, which may define additional settings: skip those.
        project_config = apply_overrides(Path("params.yaml"), {}) or {}
        for name, section in sections.items():
            project_section = project_config.get(name) or {}
            section |= {key: project_section[key] for key in section if key in project_section}
    sections["data"] |= {"path": args.dataset, "classes": args.classes or UNSET, "features": UNSET}
    if args.ignore:
        sections["data"]["ignore"] = args.ignore
    if args.columns:
        assignments = (argument.rpartition("=") for argument in args.columns)
        sections["data"]["columns"] = {column: role for column, _, role in assignments}
    settings = validate_config(CheckSettings, sections, "params.yaml")
    dataset = load_dataset(settings.data, settings.language.model)
    print(dataset.describe())

"""Arguments that several commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gzsl.errors import GzslError
from gzsl.log import logger

if TYPE_CHECKING:
    from gzsl.incremental.descriptions import Rows
    from gzsl.model.model import Model


def add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model directory, such as models/gzsl")


def add_runtime_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    parser.add_argument("--precision", choices=("auto", "int8", "bf16", "fp32"), default="auto")


def load_model(args: Namespace) -> Model:
    """Load `args.model`. Only `runtime` is validated, since a project may extend other sections."""
    from gzsl.config.defaults import read_defaults
    from gzsl.config.runtime import RuntimeSettings
    from gzsl.config.schema import validate_config
    from gzsl.model.model import Model

    overrides = {name: getattr(args, name, "auto") for name in ("device", "precision")}
    config = read_defaults()["runtime"] | overrides
    runtime = validate_config(RuntimeSettings, config, "the command line")
    return Model.load(args.model, runtime)


def add_shares_argument(parser: ArgumentParser) -> None:
    help_text = "class priors: estimated from the model's unlabelled images, if any, or uniform"
    parser.add_argument("--shares", choices=("learned", "equal"), default="learned", help=help_text)


def add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="directory for the new model"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a model in that directory"
    )


def run_edit(args: Namespace, edit: Callable[[Model], Model]) -> None:
    """Load `args.model`, apply `edit`, and save the result to `args.output`."""
    from gzsl.io.pipeline_outputs import require_outside_pipeline
    from gzsl.model.serialization import require_output_directory

    # Validate the output path first, since an edit may read many images.
    require_outside_pipeline(args.output)
    require_output_directory(args.output, args.overwrite)
    edited_model = edit(load_model(args))
    edited_model.save(args.output, overwrite=args.overwrite)
    logger.info(f"saved a model with {len(edited_model.classes_)} classes to {args.output}")


def add_class_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, nargs="?", help="a class table with the columns of classes.csv"
    )
    parser.add_argument(
        "--name", help="one class name instead of a table, for a model that encodes text"
    )
    parser.add_argument(
        "--description", help="the description of --name; optional if the model encodes names"
    )


def get_class_rows(args: Namespace, model: Model) -> Rows:
    """Return the path `args.table`, or one row built from --name and --description."""
    if (args.table is None) != bool(args.name) or (args.table and args.description):
        raise GzslError("pass either a class table, or --name with an optional --description")
    key_column = model.classes.recipe.get("key", "class")
    rows: Rows = args.table or [{key_column: args.name, "description": args.description}]
    return rows

"""The `data` section: the dataset and its split."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from gzsl.config.schema import AutoIsNone, Fraction, NonNegativeInt, OptionalPath, Section
from gzsl.io.files import UNSET

# DVC overwrites this directory, so params.yaml does not show it: a user might add files to it.
DEMO_DIRECTORY = Path("data/demo/letters")
# The values of `data.columns`: how a column of the class table is interpreted.
Reading = Literal["class", "name", "description", "number", "category", "ignore"]


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class DataSettings(Section):
    path: Annotated[Path, BeforeValidator(lambda path: DEMO_DIRECTORY if path == UNSET else path)]
    classes: OptionalPath
    features: OptionalPath
    unlabelled: OptionalPath
    ignore: Annotated[list[str], BeforeValidator(_wrap_string_in_list)]
    columns: dict[str, Reading]
    text_model: Annotated[str | None, AutoIsNone]
    seed: NonNegativeInt
    unseen_fraction: Fraction
    test_fraction: Fraction
    validation_fraction: Annotated[Fraction, Field(gt=0)]

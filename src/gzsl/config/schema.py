"""The field types and base class of the settings, and the parsing and validation of YAML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gzsl.errors import GzslError, format_suggestion
from gzsl.io.files import UNSET


def _reject_boolean(value: object) -> object:
    """Reject booleans, which pydantic would convert to 0 or 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number, not a boolean")
    return value


_NotBoolean = BeforeValidator(_reject_boolean)
AutoIsNone = BeforeValidator(lambda value: None if value == "auto" else value)
PositiveInt = Annotated[int, Field(ge=1), _NotBoolean]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**32), _NotBoolean]
Dimension = Annotated[int, Field(ge=1, le=65_536), _NotBoolean]
FiniteFloat = Annotated[float, _NotBoolean]
PositiveFloat = Annotated[float, Field(gt=0), _NotBoolean]
NonNegativeFloat = Annotated[float, Field(ge=0), _NotBoolean]
Fraction = Annotated[float, Field(ge=0, lt=1), _NotBoolean]
ImageSize = Annotated[int, Field(ge=8, le=2048), _NotBoolean]
OptionalPath = Annotated[Path | None, BeforeValidator(lambda path: None if path == UNSET else path)]


class Section(BaseModel):
    """An immutable group of settings that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def apply_overrides(path: Path, overrides: Mapping[str, Any]) -> Any:
    """Return the unvalidated content of the YAML file `path`, with `overrides` applied.

    The keys of `overrides` are dotted names such as 'hybrid.steps'. Raise `GzslError` if the file
    is not valid YAML.
    """
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise GzslError(f"{path} is not valid YAML: {error}") from error
    for dotted_name, value in overrides.items():
        *section_names, key = dotted_name.split(".")
        section = config
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[key] = value
    return config


def validate_config[Settings: BaseModel](
    schema: type[Settings], config: Any, source: str
) -> Settings:
    """Return the nested dictionary `config` as an instance of `schema`.

    Raise `GzslError` with a line for each invalid setting. `source` names the origin of `config`
    in that message.
    """
    try:
        return schema.model_validate(config)
    except ValidationError as error:
        messages = "\n  ".join(_format_error(schema, details) for details in error.errors())
        raise GzslError(f"invalid settings in {source}:\n  {messages}") from None


def _format_error(schema: type[BaseModel], details: Mapping[str, Any]) -> str:
    """Return the message for one entry of `ValidationError.errors()`."""
    location = [str(part) for part in details["loc"]]
    name = ".".join(location) or "the file"
    if details["type"] == "extra_forbidden":
        section: Any = schema.model_fields[location[0]].annotation if len(location) > 1 else schema
        return f"{name} is not a setting{format_suggestion(location[-1], section.model_fields)}"
    if details["type"] == "missing":
        return f"{name} is missing"
    value_text = "" if isinstance(details["input"], dict) else f" is {details['input']!r}"
    return f"{name}{value_text}: {details['msg'].removeprefix('Value error, ')}"

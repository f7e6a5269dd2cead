"""The `demo` section: the built-in dataset."""

from typing import Annotated

from pydantic import Field

from gzsl.config.schema import ImageSize, PositiveInt, Section


class DemoSettings(Section):
    images_per_class: Annotated[PositiveInt, Field(ge=3)]
    size: ImageSize

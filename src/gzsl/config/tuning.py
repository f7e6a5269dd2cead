"""The `train_lowres` and `finetune_highres` sections, which share one schema."""

from typing import Annotated

from pydantic import Field

from gzsl.config.schema import (
    AutoIsNone,
    ImageSize,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
)


class TuningSettings(Section):
    size: Annotated[ImageSize | None, AutoIsNone]
    epochs: NonNegativeInt
    images_per_class: PositiveInt
    batch_size: PositiveInt
    rate: PositiveFloat
    layer_decay: Annotated[PositiveFloat, Field(le=1)]

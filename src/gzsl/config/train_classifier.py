"""The `train_classifier` section: the final softmax."""

from gzsl.config.schema import NonNegativeInt, PositiveFloat, PositiveInt, Section


class ClassifierSettings(Section):
    steps: NonNegativeInt
    batch_size: PositiveInt
    rate: PositiveFloat
    temperature: PositiveFloat

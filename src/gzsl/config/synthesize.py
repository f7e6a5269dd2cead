"""The `synthesize` section: synthetic features for the unseen classes."""

from gzsl.config.schema import NonNegativeFloat, PositiveInt, Section


class SynthesisSettings(Section):
    per_class: PositiveInt
    most: PositiveInt
    spread: NonNegativeFloat

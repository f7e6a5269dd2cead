"""The `backbone` section: the network, and the settings common to both fine-tuning stages."""

from gzsl.config.schema import FiniteFloat, Fraction, NonNegativeInt, OptionalPath, Section


class BackboneSettings(Section):
    name: str
    weights: OptionalPath
    keep: OptionalPath
    seed: NonNegativeInt
    flip: bool
    zoom: Fraction
    min_gain: FiniteFloat

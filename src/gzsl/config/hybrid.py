"""The `hybrid` section: generator, critic and embedding."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from gzsl.config.schema import (
    Dimension,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
)
from gzsl.errors import format_suggestion

_GENERATOR_BY_ANCHOR = {"gaussian": "anchored", "none": "published"}
_RESERVED_CURVE_COLUMNS = {"step", "loss", "accuracy"}


class HybridSettings(Section):
    method: Literal["contrastive", "basic", "generation", "embedding"]
    anchor: Literal["gaussian", "none"]
    adversary: Literal["wasserstein", "logistic", "none"]
    terms: dict[str, NonNegativeFloat]
    generator: str
    folds: PositiveInt
    steps: NonNegativeInt
    critic_steps: PositiveInt
    batch_size: Dimension
    rate: PositiveFloat
    hidden: Dimension
    embedding_size: Dimension
    projection_size: Dimension
    comparator_hidden: Dimension
    penalty: NonNegativeFloat
    margin: PositiveFloat
    temperature: PositiveFloat
    instance_weight: NonNegativeFloat
    class_weight: NonNegativeFloat
    feedback: NonNegativeFloat

    @property
    def generator_file(self) -> str:
        """The module name in hybrid/generators/, with 'auto' resolved according to `anchor`."""
        return _GENERATOR_BY_ANCHOR[self.anchor] if self.generator == "auto" else self.generator

    @model_validator(mode="after")
    def _validate_plugins(self) -> Self:
        """Validate plugin names, so that a typo stops the run before the backbone is fine-tuned."""
        for term_name in self.terms:
            _require_plugin_file("terms", term_name)
        _require_plugin_file("generators", self.generator_file)
        if self.generator == "anchored" and self.anchor == "none":
            raise ValueError("generator 'anchored' needs anchor gaussian, but anchor is none")
        if self.generator == "published" and self.anchor == "gaussian":
            raise ValueError("generator 'published' needs anchor none, but anchor is gaussian")
        if reserved_names := sorted(self.terms.keys() & _RESERVED_CURVE_COLUMNS):
            raise ValueError(
                f"{reserved_names[0]!r} is a column of the training curve: rename that term"
            )
        return self

    @model_validator(mode="after")
    def _validate_generator_objective(self) -> Self:
        has_objective = self.adversary != "none" or self.anchor != "none" or self.terms
        if self.method != "embedding" and not has_objective:
            raise ValueError(
                "with anchor and adversary both none, the generator stays random: set one of "
                "them, or add a loss to terms"
            )
        return self


def _require_plugin_file(package: str, name: str) -> None:
    """Raise `ValueError` unless hybrid/<package>/<name>.py exists. The file is not imported."""
    directory = Path(__file__).parents[1] / "hybrid" / package
    available_names = [path.stem for path in directory.glob("*.py")]
    if name not in available_names:
        suggestion = format_suggestion(name, available_names)
        raise ValueError(f"there is no src/gzsl/hybrid/{package}/{name}.py{suggestion}")

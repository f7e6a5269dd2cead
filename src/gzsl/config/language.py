"""The `language` section: the vision-language model that encodes class names."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from gzsl.config.schema import AutoIsNone, Section

DEFAULT_MODEL = "timm/ViT-B-16-SigLIP2"  # chosen by validation: see docs/method.md


def resolve_model_name(model: str) -> str:
    """Return the hub name or directory for `language.model`, with 'auto' resolved."""
    return DEFAULT_MODEL if model == "auto" else model


class LanguageSettings(Section):
    model: Annotated[str, BeforeValidator(lambda value: "none" if value is None else value)]
    prompt: Annotated[str | None, AutoIsNone]

    @model_validator(mode="after")
    def _validate_prompt(self) -> Self:
        if self.prompt is not None and "{}" not in self.prompt:
            raise ValueError(
                "the prompt needs {} as a placeholder for the class name, as in "
                f"'a photo of a {{}}.', but is {self.prompt!r}"
            )
        return self

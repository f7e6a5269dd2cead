"""The image tower of an open_clip model, such as CLIP or SigLIP, as an encoder."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Self

from open_clip.model import _build_vision_tower
from torch import Tensor

from gzsl.encoders.base import Encoder, EncoderSpec
from gzsl.encoders.open_clip_files import read_config, read_weights
from gzsl.encoders.open_clip_tower import build_tower
from gzsl.encoders.text.tower import TextTower
from gzsl.errors import GzslError
from gzsl.io.language_files import CONFIG, REMEDY, LanguageFiles

# `EncoderSpec.least_kept` for each `resize_mode` of open_clip.
_MIN_CROP_FRACTIONS = {"shortest": 0.0, "squash": 1.0}


class OpenClipEncoder(Encoder):
    """An image tower whose text tower is loaded on demand from the original model files.

    `save` omits the text tower, which is large and which prediction does not need.
    """

    @property
    def width(self) -> int:
        return int(self.spec.options["tower"]["embed_dim"])

    @property
    def files(self) -> LanguageFiles:
        """The location and the revision of the original model files."""
        return LanguageFiles(**self.spec.options["files"])

    def embed_images(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images)
        return features

    def embed_text(self, texts: Sequence[str]) -> Tensor:
        """Return unit vectors `(len(texts), width)`, using the image tower's device and dtype."""
        parameter = next(self.network.parameters())
        return self._text_tower(texts, parameter.device, parameter.dtype)

    @cached_property
    def _text_tower(self) -> TextTower:
        return TextTower(self.files)

    @classmethod
    def from_weights(cls, spec: EncoderSpec, weights: dict[str, Tensor]) -> Self:
        stored_options = spec.options["tower"]
        vision_config = stored_options["vision_cfg"] | {"timm_model_pretrained": False}
        options = stored_options | {"vision_cfg": vision_config}
        network = build_tower(lambda: _build_vision_tower(**options), weights, spec.name)
        return cls(network, spec)

    @classmethod
    def from_pretrained(cls, files: LanguageFiles) -> Self:
        """Load the image tower from `files`. Raise `GzslError` if the model is unsupported."""
        model_config, preprocess_config = read_config(files)
        vision_config = model_config["vision_cfg"]
        size = vision_config.get("image_size", 224)
        if isinstance(size, list) and len(size) == 2 and size[0] == size[1]:
            size = size[0]
        if not isinstance(size, int):
            raise GzslError(
                f"{files.get(CONFIG)}: vision_cfg.image_size={size!r} is not a square: {REMEDY}"
            )
        tower_options = {
            "embed_dim": model_config["embed_dim"],
            "vision_cfg": vision_config,
            "quick_gelu": model_config.get("quick_gelu", False),
        }
        spec = EncoderSpec(
            name=files.place,
            size=size,
            mean=list(preprocess_config.mean),
            std=list(preprocess_config.std),
            interpolation=preprocess_config.interpolation,
            least_kept=_MIN_CROP_FRACTIONS[preprocess_config.resize_mode],
            library="open_clip",
            options={"tower": tower_options, "files": asdict(files)},
            pooling="head",
        )
        return cls.from_weights(spec, read_weights(files, "visual"))

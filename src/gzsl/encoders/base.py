"""The common interface of the networks that map images, and optionally text, to features."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from gzsl.errors import GzslError
from gzsl.io.files import write_json
from gzsl.io.images import ImageLike, open_rgb
from gzsl.runtime.device import fork_rng

# (scale, x, y), each in [0, 1]: the crop's side relative to the region, and its position in it.
Crop = Sequence[float] | np.ndarray
_FULL_CROP = (1, 0.5, 0.5)
DEFAULT_PATCH_SIZE = 16  # assumed for a network without patches
# Pillow first reduces by an integer factor, to at least this multiple of the target size. That is
# faster than direct resampling, and indistinguishable from it.
_REDUCING_GAP = 3.0


@dataclass(frozen=True)
class EncoderSpec:
    """All settings that determine an image's feature, apart from the weights.

    The field names are the keys of the stored JSON file. The defaults are those of model format 1.

    Attributes:
        name: The model's name in timm, or its repository or directory for open_clip.
        size: The side of the square input, in pixels.
        mean: The mean of each RGB channel, for pixel values in [0, 1].
        std: The standard deviation of each RGB channel, on the same scale.
        interpolation: The name of Pillow's resampling filter, in lowercase.
        tuned: Whether the weights were fine-tuned on the dataset.
        least_kept: The minimum fraction of the longer image side that the crop retains. 0 gives a
            square center crop, and 1 resizes the whole image without keeping its aspect ratio.
        library: 'timm' or 'open_clip'.
        architecture: The architecture that the library builds, if `name` does not imply it.
        options: The arguments with which the library builds the network.
        pooling: 'head' or 'token'; see `TimmEncoder`.
    """

    name: str
    size: int
    mean: list[float]
    std: list[float]
    interpolation: str
    tuned: bool = False
    least_kept: float = 0.75
    library: str = "timm"
    architecture: str | None = None
    options: dict[str, Any] = field(default_factory=lambda: {"dynamic_img_size": True})
    pooling: str = "token"


class Encoder(nn.Module, ABC):
    """A network with its preprocessing. Calling it embeds a batch of preprocessed images."""

    def __init__(self, network: nn.Module, spec: EncoderSpec) -> None:
        super().__init__()
        self.network: Any = network
        self.spec = spec

    @property
    @abstractmethod
    def width(self) -> int:
        """The dimension of a feature vector."""

    @property
    def patch_size(self) -> int | None:
        """The patch side in pixels, which must divide `spec.size`; None if nothing has to."""
        return None

    @property
    def token_count(self) -> int:
        """The number of patches per image, as a measure of compute and memory."""
        patches_per_side = self.spec.size // (self.patch_size or DEFAULT_PATCH_SIZE)
        return max(1, patches_per_side) ** 2

    @property
    def decode_size(self) -> int:
        """The minimum side at which a file is decoded.

        JPEG's reduced decoding is a coarse filter, whose aliasing would reach the feature if the
        result were not downsampled by at least another factor of 2.
        """
        return 2 * self.spec.size

    def preprocess(self, source: ImageLike, crop: Crop = _FULL_CROP) -> Tensor:
        """Decode `source` and apply `crop_and_resize`. Raise `UnreadableImage` if it is invalid."""
        return self.crop_and_resize(open_rgb(source, self.decode_size), crop)

    def crop_and_resize(self, image: Image.Image, crop: Crop = _FULL_CROP) -> Tensor:
        """Return the central region of an RGB `image` as uint8 pixels `(size, size, 3)`.

        Along each axis the region spans `max(shorter side, spec.least_kept * side)` pixels.
        `crop` selects a part of that region, for data augmentation.
        """
        scale, *positions = crop
        intervals = []
        for side, position in zip(image.size, positions, strict=True):
            region = max(min(image.size), self.spec.least_kept * side)
            start = (side - region) / 2 + position * region * (1 - scale)
            intervals.append((start, min(start + region * scale, side)))
        (left, right), (top, bottom) = intervals
        resized = image.resize(
            (self.spec.size, self.spec.size),
            resample=Image.Resampling[self.spec.interpolation.upper()],
            box=(left, top, right, bottom),
            reducing_gap=_REDUCING_GAP,
        )
        return torch.from_numpy(np.array(resized))

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `pixels` `(batch, size, size, 3)` in [0, 255] to fp32 features `(batch, width)`."""
        mean, std = torch.tensor([self.spec.mean, self.spec.std], device=pixels.device) * 255
        dtype = next(self.network.parameters()).dtype
        normalized = ((pixels - mean) / std).to(dtype)
        return self.embed_images(normalized.permute(0, 3, 1, 2)).float()

    @abstractmethod
    def embed_images(self, images: Tensor) -> Tensor:
        """Map normalized `images` `(batch, 3, size, size)` to features `(batch, width)`."""

    def embed_text(self, texts: Sequence[str]) -> Tensor:
        """Return embeddings `(len(texts), width)` in the space of the image features.

        Raise `GzslError` if the encoder has no text tower.
        """
        raise GzslError(
            f"{self.spec.name} cannot read text, as it has no text tower: use an open_clip model"
        )

    def with_size(self, size: int) -> Self:
        """Return an encoder for inputs of `size` pixels that shares this one's network."""
        return type(self)(self.network, replace(self.spec, size=size))

    def copy_for_inference(self) -> Self:
        """Return a copy for inference: on the CPU, in evaluation mode and without gradients."""
        return copy.deepcopy(self).cpu().eval().requires_grad_(False)

    def save(self, directory: Path, name: str) -> None:
        """Write the weights to `directory/name.safetensors`, and the spec to `name.json`."""
        # The tensors are copied, because safetensors rejects tensors that share storage.
        state = {
            key: tensor.to("cpu", copy=True).contiguous()
            for key, tensor in self.network.state_dict().items()
        }
        save_file(state, directory / f"{name}.safetensors")
        write_json(directory / f"{name}.json", asdict(self.spec))

    @classmethod
    @abstractmethod
    def from_weights(cls, spec: EncoderSpec, weights: dict[str, Tensor]) -> Self:
        """Build the encoder from the `spec` and `weights` that `save` wrote, without a download."""


def build_without_weights(build_network: Callable[[], nn.Module]) -> nn.Module:
    """Return a network for `load_state_dict(..., assign=True)`, preserving the RNG state.

    Random initialization is slow, so the network is built on the meta device. One with buffers is
    built normally, because its constructor may compute buffers that are not stored.
    """
    with fork_rng():
        with torch.device("meta"):
            network = build_network()
        has_buffers = bool(list(network.buffers()))
        return build_network() if has_buffers else network

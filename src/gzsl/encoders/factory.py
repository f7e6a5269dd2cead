"""Loading a stored encoder of any supported library."""

from dataclasses import fields
from pathlib import Path

from safetensors.torch import load_file

from gzsl.encoders.base import Encoder, EncoderSpec
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.errors import GzslError
from gzsl.io.files import read_json

_LIBRARIES = ("timm", "open_clip")


def load_encoder(directory: Path, name: str) -> Encoder:
    """Load the encoder that `Encoder.save(directory, name)` wrote.

    Raise `GzslError` if its spec has a key or a library that this version does not support.
    """
    spec = _read_spec(directory / f"{name}.json")
    weights = load_file(directory / f"{name}.safetensors")
    if spec.library == "timm":
        return TimmEncoder.from_weights(spec, weights)
    from gzsl.encoders.open_clip_encoder import OpenClipEncoder  # open_clip is slow to import

    return OpenClipEncoder.from_weights(spec, weights)


def _read_spec(path: Path) -> EncoderSpec:
    values = read_json(path)
    if unknown_keys := values.keys() - {field.name for field in fields(EncoderSpec)}:
        unsupported = f"key {min(unknown_keys)!r}"
    elif (spec := EncoderSpec(**values)).library not in _LIBRARIES:
        unsupported = f"library={spec.library!r}"
    else:
        return spec
    raise GzslError(
        f"{path} ({unsupported}) describes an encoder that this gzsl does not have: upgrade it"
    )

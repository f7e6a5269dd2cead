"""Building the image tower or the text tower of an open_clip model from its weights."""

from collections.abc import Callable

from torch import Tensor, nn

from gzsl.encoders.base import build_without_weights
from gzsl.errors import GzslError
from gzsl.io.language_files import CONFIG, REMEDY


def build_tower(
    build_network: Callable[[], nn.Module], weights: dict[str, Tensor], model_name: str
) -> nn.Module:
    """Return the result of `build_network` with `weights` loaded, frozen and in fp32.

    Raise `GzslError`, naming `model_name`, if it cannot be built or `weights` do not match it.
    """
    remedy = f"make {CONFIG} match the weights, or {REMEDY}"
    try:
        tower = build_without_weights(build_network)
        missing_keys, unexpected_keys = tower.load_state_dict(weights, strict=False, assign=True)
    except Exception as error:  # open_clip and timm raise many types for a bad configuration
        raise GzslError(f"cannot build {model_name} ({str(error)[:400]}): {remedy}") from error
    if missing_keys:
        raise GzslError(f"{model_name}: the weights lack {missing_keys[0]!r}: {remedy}")
    if unused_block_keys := [key for key in unexpected_keys if "blocks." in key]:
        raise GzslError(f"{model_name}: no layer takes {unused_block_keys[0]!r}: {remedy}")
    return tower.float().eval().requires_grad_(False)

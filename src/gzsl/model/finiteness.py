"""The check that a model holds no NaN or infinity, which runs before it is saved or exported."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import numpy as np
import torch
from pydantic import BaseModel
from safetensors import safe_open

from gzsl.errors import GzslError, format_truncated_list
from gzsl.hybrid.models import Hybrid
from gzsl.inference.predictor import Predictor
from gzsl.inference.verified_files import VerifiedFiles

# In these fields an infinity disables a threshold or a bound. NaN is still invalid.
_UNBOUNDED_FIELDS = (".name_cut", ".descriptor_range")


def require_finite_model(model: Predictor) -> None:
    """Raise `GzslError` if a stored value, or the head computed from them, is not finite."""
    paths = list(_find_non_finite(model, "model"))
    if not paths:
        paths = list(_find_non_finite(model.get_head("learned"), "model.head"))
    if paths:
        raise GzslError(
            f"the model has NaN or infinite values in {format_truncated_list(paths, 4)}, so "
            "nothing was written: repeat the edits on the original model, or train it again"
        )


def _find_non_finite(value: object, path: str) -> Iterator[str]:
    """Yield the attribute path of each tensor, array or float in `value` that is not finite."""
    if isinstance(value, torch.Tensor):
        is_valid = ~value.isnan() if path.endswith(_UNBOUNDED_FIELDS) else value.isfinite()
        if not is_valid.all():
            yield path
    elif isinstance(value, np.ndarray):
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            yield path
    elif isinstance(value, float | np.floating):
        if not math.isfinite(value):
            yield path
    else:
        for name, child in _iter_children(value):
            yield from _find_non_finite(child, f"{path}.{name}")


def _iter_children(value: object) -> Iterator[tuple[object, object]]:
    """Yield the name and value of each member of a container. Other values have none."""
    if isinstance(value, VerifiedFiles):
        for path in value.verify():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
    elif isinstance(value, Hybrid):
        yield from value.state_dict().items()
        yield from (item for item in vars(value).items() if not item[0].startswith("_"))
    elif isinstance(value, BaseModel):
        yield from value
    elif is_dataclass(value):
        yield from ((field.name, getattr(value, field.name)) for field in fields(value))
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=True)

"""Reading and validating an open_clip model's configuration and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from open_clip.constants import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gzsl.errors import GzslError
from gzsl.io.files import read_json
from gzsl.io.language_files import CONFIG, REMEDY, LanguageFiles

_PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]


class PreprocessConfig(BaseModel):
    """The `preprocess_cfg` section, with open_clip's defaults."""

    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = OPENAI_DATASET_MEAN
    std: tuple[_PositiveFloat, _PositiveFloat, _PositiveFloat] = OPENAI_DATASET_STD
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    resize_mode: Literal["shortest", "squash"] = "shortest"

    @model_validator(mode="before")
    @classmethod
    def _apply_open_clip_conventions(cls, section: Any) -> Any:
        """Use the default for null and for `random`, a training option; broadcast scalars."""
        if not isinstance(section, dict):
            return section
        values = {key: value for key, value in section.items() if value and value != "random"}
        for key in values.keys() & {"mean", "std"}:
            channels = values[key] if isinstance(values[key], list) else [values[key]]
            values[key] = channels * 3 if len(channels) == 1 else channels
        return values


def read_config(files: LanguageFiles) -> tuple[dict[str, Any], PreprocessConfig]:
    """Return `model_cfg` and `preprocess_cfg`. Raise `GzslError` if the model is unsupported."""
    path = files.get(CONFIG)
    try:
        config = read_json(path)
        model_config = dict(config["model_cfg"])
    except (ValueError, KeyError, TypeError) as error:
        raise GzslError(f"{path} is not an open_clip configuration: {REMEDY}") from error
    has_towers = all(isinstance(model_config.get(key), dict) for key in ("vision_cfg", "text_cfg"))
    if not has_towers or "embed_dim" not in model_config or model_config.get("multimodal_cfg"):
        raise GzslError(f"{path} is not a model of one image tower and one text tower: {REMEDY}")
    if name := model_config["text_cfg"].get("hf_model_name"):
        raise GzslError(
            f"{path}: text_cfg.hf_model_name={name!r} is a text tower from `transformers`, which "
            f"is not supported: {REMEDY}"
        )
    try:
        return model_config, PreprocessConfig.model_validate(config.get("preprocess_cfg") or {})
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, ("preprocess_cfg", *first_error["loc"])))
        raise GzslError(
            f"{path}: {key}={first_error['input']!r} is not supported ({first_error['msg']}): "
            f"correct it, or {REMEDY}"
        ) from error


def read_weights(files: LanguageFiles, tower: Literal["visual", "text"]) -> dict[str, Tensor]:
    """Return the state dict of `tower`. Raise `GzslError` if the checkpoint is damaged."""
    path = files.get_weights()
    if path.suffix != ".safetensors":
        state = _load_checkpoint(path)
        name_by_key = _map_tower_keys(list(state), tower)
        return {key: state[name] for key, name in name_by_key.items()}
    try:
        with safe_open(path, "pt") as file:
            name_by_key = _map_tower_keys(file.keys(), tower)
            return {key: file.get_tensor(name) for key, name in name_by_key.items()}
    except SafetensorError as error:
        raise GzslError(f"{path} is damaged ({error}): delete it and download it again") from error


def _map_tower_keys(names: list[str], tower: str) -> dict[str, str]:
    """Map the keys of a tower's state dict to the checkpoint's `names`."""
    # DistributedDataParallel adds the prefix "module.".
    name_by_key = {name.removeprefix("module."): name for name in names}
    prefix = f"{tower}."
    if tower == "text" and not any(key.startswith(prefix) for key in name_by_key):
        # Without `custom_text`, the text tower's tensors are at the top level.
        return {key: name for key, name in name_by_key.items() if not key.startswith("visual.")}
    return {
        key.removeprefix(prefix): name
        for key, name in name_by_key.items()
        if key.startswith(prefix)
    }


def _load_checkpoint(path: Path) -> Mapping[str, Tensor]:
    """Return the tensors of a PyTorch checkpoint, without running any code from its pickle."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        state = checkpoint.get("state_dict", checkpoint)
        return {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    except Exception as error:  # unpickling a damaged file raises errors of many types
        raise GzslError(
            f"{path} is damaged, or is not a state dict that loads with weights_only=True: "
            "download it again, or save the state dict as open_clip_model.safetensors"
        ) from error

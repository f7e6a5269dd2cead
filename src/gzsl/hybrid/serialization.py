"""Hybrid models as safetensors files, with their architecture as JSON in the header."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from gzsl.classifiers.gaussian import Gaussian, GaussianHyperparameters
from gzsl.errors import GzslError
from gzsl.hybrid.models import Architecture, Hybrid
from gzsl.runtime.device import fork_rng

FINAL_FILE = "final.safetensors"
Stored = tuple[dict[str, Any], dict[str, Tensor]]  # header and tensors


@dataclass(frozen=True)
class Hybrids:
    """The model of all seen classes, and one for each fitting fold unless it is closed-form."""

    final: Hybrid
    fold_models: list[Hybrid]

    def save(self, directory: Path) -> None:
        """Create `directory`, which must not exist, with one file for each model."""
        directory.mkdir()
        save_hybrid(self.final, directory / FINAL_FILE)
        for fold_index, fold_model in enumerate(self.fold_models):
            save_hybrid(fold_model, directory / f"fold-{fold_index:03d}.safetensors")

    @classmethod
    def load(cls, directory: Path) -> Hybrids:
        """Read a directory that `save` wrote."""
        fold_models = [load_hybrid(path) for path in sorted(directory.glob("fold-*.safetensors"))]
        return cls(load_hybrid(directory / FINAL_FILE), fold_models)


def save_hybrid(model: Hybrid, path: Path) -> None:
    """Write `model`, including its Gaussian model, to the safetensors file `path`."""
    tensors = {
        f"gaussian.{name}": value
        for name, value in vars(model.gaussian).items()
        if torch.is_tensor(value)
    }
    tensors |= {f"generator.{name}": value for name, value in model.absent_generator.items()}
    tensors |= model.state_dict()
    header = {
        "architecture": model.architecture.model_dump(),
        "choices": asdict(model.gaussian.choices),
        "text_width": model.gaussian.text_width,
        "strength": model.strength,
    }
    contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous_tensors, path, {"gzsl": json.dumps(header)})


def load_hybrid(path: Path) -> Hybrid:
    """Return the model that `save_hybrid` wrote to `path`, in evaluation mode."""
    return build_hybrid(*read_hybrid(path))


def read_hybrid(path: Path) -> Stored:
    """Return the header and the tensors of the file `path`, without building a model."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["gzsl"]), tensors


def build_hybrid(header: dict[str, Any], tensors: dict[str, Tensor]) -> Hybrid:
    """Build a model in evaluation mode from the result of `read_hybrid`. This modifies `tensors`.

    If the generator's plugin is missing or does not match the stored weights, the model gets no
    generator and keeps those weights in `absent_generator`. Unknown hyperparameters are ignored.
    """
    known_names = {field.name for field in fields(GaussianHyperparameters)}
    hyperparameters = GaussianHyperparameters(
        **{name: value for name, value in header["choices"].items() if name in known_names}
    )
    gaussian_tensors: dict[str, Any] = _pop_prefixed(tensors, "gaussian.")
    gaussian = Gaussian(
        **gaussian_tensors, choices=hyperparameters, text_width=header["text_width"]
    )
    generator_state = _pop_prefixed(tensors, "generator.")
    with fork_rng():  # weight initialization must not advance the caller's random state
        model = Hybrid.build(gaussian, Architecture(**header["architecture"]))
        model.load_state_dict(tensors)
        try:
            generator = model.build_generator()
            if generator is not None:
                generator.load_state_dict(generator_state)
                model.generator = generator
        except GzslError, RuntimeError:
            model.absent_generator = generator_state
    model.strength = header["strength"]
    return model.eval()


def _pop_prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Remove the entries whose names start with `prefix`, and return them without that prefix."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}

"""The schema of the whole params.yaml. defaults.yaml has each default and its description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from gzsl.config.backbone import BackboneSettings
from gzsl.config.data import DataSettings
from gzsl.config.defaults import DEFAULTS_PATH
from gzsl.config.demo import DemoSettings
from gzsl.config.hybrid import HybridSettings
from gzsl.config.language import LanguageSettings
from gzsl.config.runtime import RuntimeSettings
from gzsl.config.schema import NonNegativeInt, Section, apply_overrides, validate_config
from gzsl.config.synthesize import SynthesisSettings
from gzsl.config.train_classifier import ClassifierSettings
from gzsl.config.tuning import TuningSettings
from gzsl.io.files import UNSET

# The settings for which None is written as 'auto'. For all others it is an unset path.
_AUTO_KEYS = ("size", "prompt", "text_model")


class Params(Section):
    seed: NonNegativeInt
    runtime: RuntimeSettings
    demo: DemoSettings
    data: DataSettings
    language: LanguageSettings
    backbone: BackboneSettings
    train_lowres: TuningSettings
    finetune_highres: TuningSettings
    hybrid: HybridSettings
    synthesize: SynthesisSettings
    train_classifier: ClassifierSettings


def load_params(path: Path | None = None, changes: Mapping[str, Any] | None = None) -> Params:
    """Read and validate the params.yaml at `path`, or the package's defaults if it is None.

    `changes` maps dotted names, such as 'hybrid.steps', to values that override the file's. Raise
    `GzslError` if the YAML or any setting is invalid.
    """
    source = path.name if path else f"the overrides of {DEFAULTS_PATH.name}"
    config = apply_overrides(path or DEFAULTS_PATH, changes or {})
    return validate_config(Params, config, source)


def format_params(params: Params) -> str:
    """Return the settings that affect results as YAML. Of `runtime`, that is only `precision`."""
    config = params.model_dump(mode="json")
    config["runtime"] = {"precision": params.runtime.precision}
    for section in config.values():
        if isinstance(section, dict):
            section |= {
                key: "auto" if key in _AUTO_KEYS else UNSET
                for key, value in section.items()
                if value is None
            }
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

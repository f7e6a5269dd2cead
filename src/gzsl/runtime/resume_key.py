"""The key of a stage's resume state: a hash of the dependencies that dvc.yaml declares."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import yaml

from gzsl.config.params import Params
from gzsl.io.files import hash_file, list_files
from gzsl.runtime.device import Runtime

_LIBRARIES = ("torch", "timm", "pillow")
_CODE_PREFIXES = ("src/", "stages/")


def compute_resume_key(
    source_directory: Path, project_directory: Path, stage_name: str, params: Params
) -> str:
    """Return 16 hexadecimal digits that change with anything that affects a stage's result.

    Args:
        source_directory: The directory with dvc.yaml, src/ and stages/.
        project_directory: The base of the data dependencies.
        stage_name: The name in dvc.yaml, such as 'train_hybrid' or 'extract@tuned'.
        params: The parameters of the run.
    """
    base_name, _, item_key = stage_name.partition("@")
    declaration = yaml.safe_load((source_directory / "dvc.yaml").read_bytes())["stages"][base_name]
    foreach_item = declaration["foreach"][item_key] if item_key else {}
    stage = declaration.get("do", declaration)

    runtime = Runtime.from_settings(params.runtime)
    key_parts: list[object] = [runtime.device.type, runtime.dtype, runtime.int8]
    key_parts += [version(library) for library in _LIBRARIES]
    key_parts += [_get_param(params, name) for name in stage["params"]]
    for template in stage["deps"]:
        dependency = _interpolate_variables(template, params, foreach_item)
        is_code = dependency.startswith(_CODE_PREFIXES)
        path = (source_directory if is_code else project_directory) / dependency
        key_parts += [
            (file.relative_to(path).as_posix(), hash_file(file)) for file in list_files(path)
        ]
    return hashlib.sha256(repr(key_parts).encode()).hexdigest()[:16]


def _get_param(params: Params, dotted_name: str) -> object:
    return reduce(getattr, dotted_name.split("."), params)


def _interpolate_variables(template: str, params: Params, foreach_item: Mapping[str, str]) -> str:
    """Replace each `${...}` as DVC does. An unset path becomes the null device."""

    def get_value(match: re.Match[str]) -> str:
        section, _, field = match[1].partition(".")
        if section == "item":
            return _interpolate_variables(foreach_item[field], params, {})
        return str(_get_param(params, match[1]) or os.devnull)

    return re.sub(r"\$\{(.+?)\}", get_value, template)

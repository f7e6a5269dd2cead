"""The default settings. They are package data, so no project's params.yaml affects them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gzsl.config.schema import apply_overrides

DEFAULTS_PATH = Path(__file__).with_name("defaults.yaml")


def read_defaults(overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the unvalidated defaults by section, with `overrides` applied by dotted name."""
    sections: dict[str, Any] = apply_overrides(DEFAULTS_PATH, overrides or {})
    return sections

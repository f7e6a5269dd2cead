"""Migrations of stored models. Each converts a file's content to the next format version."""

from typing import Any

import torch

from gzsl.datasets.backbone_files import BACKBONE
from gzsl.hybrid.serialization import Stored

_SPACE_BY_METHOD = {
    "embedding": "descriptor",
    "generation": "feature",
    "basic": "descriptor",
    "contrastive": "learned",
}


def migrate_manifest_from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest of format 1, which had one top-level head config and 0 or 1 encoders."""
    encoders = [BACKBONE] if f"{BACKBONE}.json" in manifest["sha256"] else []
    return manifest | {"encoders": encoders, "experts": {BACKBONE: manifest}}


def migrate_hybrid_from_format_1(stored: Stored) -> Stored:
    """Convert a hybrid of format 1, which stored all training settings and any unused network."""
    header, tensors = stored
    settings = header["settings"]
    space = _SPACE_BY_METHOD[settings["method"]]
    is_anchored = settings["anchor"] == "gaussian"
    generator = "anchored" if is_anchored else "published"
    architecture = settings | {
        "space": space,
        "generator": None if settings["method"] == "embedding" else generator,
    }
    migrated_tensors = {
        name.replace("generator.", "generator.network."): value
        for name, value in tensors.items()
        if not (space == "feature" and name.startswith("embedding."))
    }
    if not is_anchored:
        migrated_tensors["lengths"] = torch.ones(2)  # read only where the generator is missing
    return header | {"architecture": architecture, "text_width": 0}, migrated_tensors

"""Protection against writing a user's files to paths that the DVC pipeline overwrites."""

import os
import re
from pathlib import Path

import yaml

from gzsl.errors import GzslError


def require_outside_pipeline(target: Path) -> None:
    """Raise `GzslError` if `target` is, or is inside, an output of a gzsl stage.

    DVC deletes a stage's outputs before running it, whichever program wrote them. The dvc.yaml
    of every ancestor directory is checked.
    """
    resolved_target = target.resolve()
    for directory in resolved_target.parents:
        pipeline_path = directory / "dvc.yaml"
        if not pipeline_path.is_file():
            continue
        relative_path = resolved_target.relative_to(directory).as_posix()
        for stage_name, output in _read_stage_outputs(pipeline_path):
            if _matches_output(relative_path, output):
                raise GzslError(
                    f"{target} belongs to the stage {stage_name}, and the next `dvc repro` would "
                    "replace it: choose another path"
                )


def _matches_output(relative_path: str, output: str) -> bool:
    """Return whether `relative_path` is within `output`, in which `${...}` matches any name."""
    literal_parts = re.split(r"\$\{.*?\}", output)
    pattern = "[^/]+".join(map(re.escape, literal_parts))
    return re.fullmatch(f"{pattern}(/.*)?", relative_path) is not None


def _read_stage_outputs(pipeline_path: Path) -> list[tuple[str, str]]:
    """Return `(stage name, output path)` for the gzsl stages, except the one that is running."""
    running_stage = os.environ.get("DVC_STAGE", "").partition("@")[0]
    try:
        stages = yaml.safe_load(pipeline_path.read_bytes())["stages"]
        return [
            (name, output if isinstance(output, str) else next(iter(output)))
            for name, stage in stages.items()
            if "-m stages." in str(stage) and name != running_stage
            for output in stage.get("do", stage).get("outs", [])
        ]
    except yaml.YAMLError, KeyError, TypeError, AttributeError:  # DVC cannot run this file either
        return []

"""Running one stage as a command, in the current directory."""

import os
from collections.abc import Callable
from pathlib import Path

from gzsl.config.params import load_params
from gzsl.errors import exit_on_user_error
from gzsl.pipeline.base.context import StageContext


def run_stage(stage_function: Callable[[StageContext], None]) -> None:
    """Call `stage_function` with params.yaml, and exit without a traceback on a user error.

    Every stage validates all sections, so that an invalid parameter of a late stage fails early.
    """
    with exit_on_user_error():
        context = StageContext(
            params=load_params(Path("params.yaml")),
            project_directory=Path(),
            # DVC_ROOT is the user's project, also while an experiment runs in a copy of it.
            workspace=Path(os.environ.get("DVC_ROOT", ".")).resolve(),
            source_directory=Path(__file__).parents[1],
        )
        stage_function(context)

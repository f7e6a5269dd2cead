"""The pipeline's stages, each run as `python -m stages.<name>`."""

import sys
from importlib.util import find_spec
from pathlib import Path

# A queued or temporary experiment runs in a copy of the project. It must import that copy's
# library, and not the workspace's, which an editable install points at.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

if find_spec("timm") is None:
    sys.exit(
        f"error: {sys.executable} lacks gzsl's packages: activate the environment, or run `make`"
    )

from gzsl.runtime.startup import set_up_process

set_up_process()

"""Commands and stages import triton only if a GPU is present, and write nothing to stderr."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import ENVIRONMENT, ROOT

MODEL = "tests/formats/3/model"
IMAGE = "tests/formats/3/image.png"
PREDICT = f"from gzsl.cli import main; main(['predict', '{MODEL}', '{IMAGE}'])"
STAGE = "import stages.train_lowres"
STAGE_WITH_GPU = f"import stages, torch; torch.cuda.device_count = lambda: 1; {STAGE}"
HOST_PROGRAM = f"import gzsl; gzsl.load('{MODEL}').predict('{IMAGE}')"


@pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no triton")
@pytest.mark.parametrize(
    ("script", "imports_triton"),
    [(PREDICT, False), (STAGE, False), (STAGE_WITH_GPU, True), (HOST_PROGRAM, True)],
    ids=["predict", "stage", "stage with GPU", "host program"],
)
def test_triton_import_and_clean_stderr(script, imports_triton):
    script += "; import sys; print(sys.modules.get('triton') is not None)"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[-1] == str(imports_triton)

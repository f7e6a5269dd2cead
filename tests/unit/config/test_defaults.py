"""The library's defaults do not depend on the params.yaml of the clone that it runs from."""

import sys

import pytest
from support import ROOT, run, set_params

from gzsl.cli import init
from gzsl.config.defaults import DEFAULTS_PATH, read_defaults

PREDICT_ARGUMENTS = ("predict", ROOT / "tests/formats/1/model", ROOT / "tests/formats/1/image.png")


@pytest.fixture
def clone(tmp_path):
    init.create(tmp_path / "clone", None)
    return tmp_path / "clone"


def run_script(clone, script, *arguments):
    """Run `script` with the clone's copy of the library, as an editable install would."""
    return run(clone, "env", "PYTHONPATH=src", sys.executable, "-c", script, *arguments)


def run_command(clone, *arguments):
    return run_script(clone, "from gzsl.cli import main; main()", *arguments)


def test_experiment_changes_neither_the_library_nor_a_new_project(clone, tmp_path):
    set_params(clone, {"hybrid.steps": 7, "hybrid.stepz": 1})
    script = "from gzsl.config.params import load_params; print(load_params().hybrid.steps)"
    assert int(run_script(clone, script)) == read_defaults()["hybrid"]["steps"] != 7
    run_command(clone, "init", tmp_path / "project")
    assert (tmp_path / "project/params.yaml").read_bytes() == DEFAULTS_PATH.read_bytes()


def test_commands_work_with_a_new_setting_and_predict_with_invalid_params(clone, shapes):
    schema_path = clone / "src/gzsl/config/hybrid.py"
    source = schema_path.read_text()
    schema_path.write_text(source.replace("    folds:", "    radius: float\n    folds:"))
    set_params(clone, {"hybrid.radius": 0.5})
    assert "seen test images" in run_command(clone, "check", shapes)
    script = "import stages.running as s; s.run_stage(lambda c: print(c.params.hybrid.radius))"
    assert float(run_script(clone, script)) == 0.5
    (clone / "params.yaml").write_text("hybrid: [")
    assert "path,predicted" in run_command(clone, *PREDICT_ARGUMENTS)

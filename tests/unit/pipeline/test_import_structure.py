"""Imports run downward and form no cycle, function-level and type-only ones included."""

import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from import_graph import ROOT, list_imports

# From the top down. A module imports only from its own package and those after it.
LAYERS = """cli __init__ estimators pipeline report model incremental inference evaluation ensemble
    hybrid finetune model_selection classifiers encoders datasets metrics runtime config io log
    errors""".split()  # noqa: SIM905
FILES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("src/gzsl/**/*.py"))
IMPORTS = {file: list_imports(file) for file in FILES}


def get_layer_index(file):
    return LAYERS.index(Path(Path(file).parts[2]).stem)


def test_imports_run_downward():
    edges = [(file, imported) for file in FILES for imported in IMPORTS[file]]
    assert len(edges) > len(FILES)
    upward_edges = [
        (file, imported)
        for file, imported in edges
        if not imported.startswith("src/") or get_layer_index(imported) < get_layer_index(file)
    ]
    assert not upward_edges


def test_imports_have_no_cycle():
    """On failure, graphlib's CycleError lists the files of one cycle."""
    assert sorted(TopologicalSorter(IMPORTS).static_order()) == FILES


@pytest.mark.parametrize(
    "stage_name", ["demo", "survey", "split", "extract_language", "describe", "extract_unlabelled"]
)
def test_light_stage_does_not_import_torch(stage_name):
    script = f"import sys, stages.{stage_name}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"False"

"""dvc.yaml lists exactly what each stage uses.

With a missing dependency DVC serves stale results, and with a surplus one it repeats work.
"""

import ast
import re
from pathlib import Path

import pytest
import yaml
from import_graph import ROOT, collect_used_files, parse_module

from gzsl.config.data import DEMO_DIRECTORY
from gzsl.config.defaults import read_defaults
from gzsl.config.params import format_params, load_params
from gzsl.io.files import UNSET
from gzsl.pipeline.base import paths
from gzsl.pipeline.runner import STAGE_FUNCTIONS

PIPELINE = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]
STAGES = {name: stage.get("do", stage) for name, stage in PIPELINE.items()}
DEFAULTS = read_defaults()
PATH_PARAMS = [
    f"{section}.{key}"
    for section in ("data", "backbone")
    for key, value in DEFAULTS[section].items()
    if value == UNSET
]
TUNING_STAGES = ["extract", "train_lowres", "finetune_highres"]
BACKBONE_STAGES = ["demo", "split", "extract_language", "describe", *TUNING_STAGES]
# These packages hold unrelated things, so a stage depends on their modules and subpackages.
MIXED_PACKAGES = ("stages", "src/gzsl/config", "src/gzsl/datasets", "src/gzsl/pipeline")
# Directories that a stage depends on as a whole. The report records a hash of all the code.
WHOLE_DIRECTORIES = {"split": ["src/gzsl/datasets"], "report": ["src", "stages"]}
# Path parameters of which a stage uses only the value, and not the content.
UNREAD_PATH_PARAMS = {
    "demo": PATH_PARAMS,
    "survey": PATH_PARAMS,  # it runs every time
    "split": ["data.unlabelled"],
    "extract": ["backbone.keep"],
    "train_lowres": ["backbone.keep"],
    "report": PATH_PARAMS,
}
# Inputs that a stage's module does not name.
IMPLICIT_INPUTS = {
    "split": [DEMO_DIRECTORY],  # the default of data.path
    "extract_unlabelled": [paths.SURVEY],  # changes with the files behind symbolic links
}


def is_covered(path, entries):
    return any(Path(path).is_relative_to(entry) for entry in entries)


def is_code(dependency):
    return is_covered(dependency, ["src", "stages"])


def list_dependencies(stage_name):
    """Return the `deps` of a stage. For `foreach`, return those of all items."""
    items = PIPELINE[stage_name].get("foreach", {}).values()
    dependencies = [entry for entry in STAGES[stage_name]["deps"] if "${item." not in entry]
    return dependencies + [value for item in items for value in item.values()]


def list_outputs(stage_name):
    outputs = [
        out if isinstance(out, str) else next(iter(out)) for out in STAGES[stage_name]["outs"]
    ]
    keys = PIPELINE[stage_name].get("foreach", [""])
    return [output.replace("${key}", key) for output in outputs for key in keys]


def get_dependency_unit(file, stage_name):
    """Return the module or package by which dvc.yaml declares `file`."""
    for directory in WHOLE_DIRECTORIES.get(stage_name, []):
        if Path(file).is_relative_to(directory):
            return directory
    parent = next(p for p in (*MIXED_PACKAGES, "src/gzsl") if Path(file).is_relative_to(p))
    return f"{parent}/{Path(file).relative_to(parent).parts[0]}"


def list_expected_code(stage_name):
    files = collect_used_files(f"stages/{stage_name}.py", set())
    return sorted({get_dependency_unit(file, stage_name) for file in files})


def find_attributes(stage_name, variable):
    """Return the dotted attributes of `variable` that a stage's own code accesses."""
    files = [
        file
        for file in collect_used_files(f"stages/{stage_name}.py", set())
        # `train_model` is the one library function that takes all sections.
        if Path(file).parent == Path("src/gzsl/pipeline") or file == "src/gzsl/model/training.py"
    ]
    attributes = set()
    for file in files:
        nodes = [node for node in ast.walk(parse_module(file)) if isinstance(node, ast.Attribute)]
        prefixes = {node.value for node in nodes}
        expressions = [ast.unparse(node) for node in nodes if node not in prefixes]
        matches = [re.match(rf"(?:context\.)?{variable}\.([\w.]+)", text) for text in expressions]
        attributes |= {match[1] for match in matches if match}
    return attributes


def list_expected_params(stage_name):
    """Return the parameters that a stage uses, with a section in place of all of its keys."""
    names = {".".join(name.split(".")[:2]) for name in find_attributes(stage_name, "params")}
    if stage_name == "report":  # it prints all sections
        names = set(DEFAULTS)
    names |= {
        section
        for section, values in DEFAULTS.items()
        if isinstance(values, dict) and all(f"{section}.{key}" in names for key in values)
    }
    names = {name for name in names if "." not in name or name.split(".")[0] not in names}
    return sorted("runtime.precision" if name == "runtime" else name for name in names)


def find_named_paths(stage_name):
    """Return the paths that a stage names, with a digest in place of a table that has one."""
    named_paths = set(IMPLICIT_INPUTS.get(stage_name, []))
    for name in find_attributes(stage_name, "paths"):
        value = getattr(paths, name.split(".")[0])
        named_paths |= set(value.values()) if isinstance(value, dict) else {value}
    # The image table holds a hash of each row of precomputed features.
    digests = {paths.IMAGES: paths.IMAGES_DIGEST, paths.PRECOMPUTED_FEATURES: paths.IMAGES_DIGEST}
    if stage_name in TUNING_STAGES:
        digests[paths.DESCRIBED] = paths.TUNING_CLASSES_DIGEST
    return {digests.get(path, path) for path in named_paths}


@pytest.mark.parametrize("stage_name", STAGES)
def test_stage_declares_exactly_its_code(stage_name):
    expected = list_expected_code(stage_name)
    declared = sorted(filter(is_code, list_dependencies(stage_name)))
    assert declared == expected, f"the code deps of {stage_name} must be: {', '.join(expected)}"
    assert STAGES[stage_name]["cmd"].startswith(f"python -m stages.{stage_name}")


@pytest.mark.parametrize("stage_name", STAGES)
def test_stage_declares_exactly_its_params(stage_name):
    expected = list_expected_params(stage_name)
    declared = sorted(STAGES[stage_name].get("params", []))
    assert declared == expected, f"the params of {stage_name} must be: {', '.join(expected)}"


@pytest.mark.parametrize("stage_name", STAGES)
def test_stage_declares_exactly_its_files(stage_name):
    named_paths = find_named_paths(stage_name)
    inputs = [
        entry for entry in list_dependencies(stage_name) if not is_code(entry) and "${" not in entry
    ]
    declared = inputs + list_outputs(stage_name)
    missing = [path for path in named_paths if not is_covered(path, declared)]
    surplus = [entry for entry in inputs if not any(is_covered(p, [entry]) for p in named_paths)]
    assert (missing, surplus) == ([], [])


@pytest.mark.parametrize("stage_name", STAGES)
def test_stage_declares_exactly_the_user_files_that_it_reads(stage_name):
    params = list_expected_params(stage_name)
    expected = {
        f"${{{name}}}"
        for name in PATH_PARAMS
        if {name, name.split(".")[0]} & set(params)
        and name not in UNREAD_PATH_PARAMS.get(stage_name, [])
    }
    assert {entry for entry in list_dependencies(stage_name) if "${" in entry} == expected


def test_runner_has_every_stage_in_topological_order():
    expected_names = [
        f"{name}@{key}" if key else name
        for name, stage in PIPELINE.items()
        for key in stage.get("foreach", [""])
    ]
    assert sorted(STAGE_FUNCTIONS) == sorted(expected_names)
    written_paths = []
    for full_name in STAGE_FUNCTIONS:
        name, _, key = full_name.partition("@")
        item = PIPELINE[name]["foreach"][key] if key else {}
        inputs = [*STAGES[name]["deps"], *item.values()]
        inputs = [entry for entry in inputs if not is_code(entry) and "${" not in entry]
        assert all(is_covered(entry, written_paths) for entry in inputs), full_name
        written_paths += [output for output in list_outputs(name) if output.endswith(key)]


def test_every_param_that_changes_results_reruns_a_stage_before_the_report():
    declared = {
        param
        for name, stage in STAGES.items()
        if name != "report"
        for param in stage.get("params", [])
    }
    partial_sections = DEFAULTS.keys() - declared - {"runtime"}
    assert {f"{name}.{key}" for name in partial_sections for key in DEFAULTS[name]} <= declared
    assert {name for name in declared if name.startswith("runtime")} == {"runtime.precision"}


def test_report_lists_only_the_runtime_param_that_changes_results():
    params = load_params(changes={"runtime.precision": "fp32"})
    assert yaml.safe_load(format_params(params))["runtime"] == {"precision": "fp32"}


@pytest.mark.parametrize(
    ("edited_path", "unaffected_stages"),
    [
        ("datasets/loader.py", [*TUNING_STAGES, "extract_language", "train_hybrid"]),
        ("datasets/readers", [*TUNING_STAGES, "extract_language", "train_hybrid"]),
        ("datasets/class_table", [*TUNING_STAGES, "extract_language", "train_hybrid"]),
        ("datasets/tabular", [*TUNING_STAGES, "extract_language", "train_hybrid"]),
        ("hybrid/losses.py", BACKBONE_STAGES),
        ("config/hybrid.py", BACKBONE_STAGES),
        ("config/synthesize.py", [*BACKBONE_STAGES, "train_hybrid"]),
        ("ensemble/softmax.py", [*BACKBONE_STAGES, "train_hybrid", "synthesize"]),
        ("config/train_classifier.py", [*BACKBONE_STAGES, "train_hybrid", "synthesize"]),
        ("report/html.py", set(STAGES) - {"report"}),
        ("report/formats.py", set(STAGES) - {"report"}),
        ("pipeline/report.py", set(STAGES) - {"report"}),
        ("cli/predict.py", set(STAGES) - {"report"}),
    ],
)
def test_code_edit_does_not_rerun_unrelated_stages(edited_path, unaffected_stages):
    path = Path("src/gzsl", edited_path)
    assert (ROOT / path).exists()
    assert not [name for name in unaffected_stages if is_covered(path, STAGES[name]["deps"])]


def test_only_the_survey_persists_and_dvc_sends_no_telemetry():
    assert [name for name, stage in STAGES.items() if "persist" in str(stage)] == ["survey"]
    config = (ROOT / ".dvc/config").read_text()
    assert "analytics = false" in config
    assert "check_update = false" in config

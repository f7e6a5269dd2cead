"""The reader for a project's DVC experiments and the committed runs they are based on."""

import hashlib
import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from gzsl.errors import GzslError
from gzsl.io.files import UNSET

PREDICTIONS = "results/predictions.parquet"
FOLDS = "results/folds.parquet"
_DATA_PARAMS = ("data.path", "data.features")
_INPUT_PARAMS = (
    *_DATA_PARAMS,
    "data.classes",
    "data.unlabelled",
    "backbone.weights",
    "backbone.keep",
)
_SHORT_HASH_LENGTH = 7


@dataclass(frozen=True)
class Experiment:
    """A DVC experiment or a committed run. Only a finished one has metrics, hashes and files."""

    name: str
    state: str  # done, failed, queued or running
    params: dict[str, Any]  # by dotted name
    metrics: dict[str, float | None] = field(default_factory=dict)
    code: str = ""  # the hash of src/ and stages/
    data: str = ""  # the hash of the images, their labels and the classes
    split: str = ""  # the hash of the split
    inputs: str = ""  # the hash of all files that the params name, such as the class table
    files: dict[str, Path] = field(default_factory=dict)  # paths in DVC's cache, by output name
    committed: bool = False


def read_experiments(all_commits: bool = False) -> list[Experiment]:
    """Return the committed run and the experiments of the project in the working directory.

    Only HEAD is read, unless `all_commits` is set. Raise `GzslError` if DVC fails or finds none.
    """
    options = ["--all-commits"] if all_commits else []
    commits = json.loads(_run_dvc("exp", "show", "--json", *options))
    cache_directory = Path(_run_dvc("cache", "dir").strip(), "files/md5")
    experiments = []
    for commit in commits:
        if commit["rev"] == "workspace":
            continue
        committed_run = _parse_experiment(commit.get("name"), commit, "success", cache_directory)
        if committed_run.state == "done":
            experiments.append(replace(committed_run, committed=True))
        for entry in commit.get("experiments") or []:
            state = (entry.get("executor") or {}).get("state", "success")
            experiments.append(
                _parse_experiment(entry.get("name"), entry["revs"][0], state, cache_directory)
            )
    if not experiments:
        raise GzslError("there are no experiments here: use `dvc exp run`, or try --all-commits")
    return experiments


def _run_dvc(*arguments: str) -> str:
    """Run a DVC command, and return its standard output."""
    command = [sys.executable, "-m", "dvc", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise GzslError(f"`dvc {' '.join(arguments)}` failed: {process.stderr.strip()}")
    return process.stdout


def _parse_experiment(
    name: str | None, revision: dict[str, Any], state: str, cache_directory: Path
) -> Experiment:
    """Convert one `revision` of `dvc exp show --json`, whose executor is in `state`."""
    name = name or revision["rev"][:_SHORT_HASH_LENGTH]
    data = revision.get("data") or {}

    def get_file_values(section: str, file: str) -> dict[str, Any]:
        return _flatten_dict(data.get(section, {}).get(file, {}).get("data", {}))

    params = {
        key: value
        for key, value in get_file_values("params", "params.yaml").items()
        if key == "runtime.precision" or not key.startswith("runtime.")
    }
    metrics = get_file_values("metrics", "results/metrics.json")
    if state != "success" or not metrics:
        # DVC reports the baseline commit's metrics for an unfinished experiment.
        return Experiment(name, "failed" if state == "success" else state, params)
    locked_params, file_hashes = _read_lock_file(revision["rev"])
    params |= locked_params

    def hash_paths(*paths: str) -> str:
        hashes = [file_hashes.get(Path(path).resolve()) for path in paths]
        return hashlib.sha256(repr(hashes).encode()).hexdigest()[:_SHORT_HASH_LENGTH]

    data_paths = [str(params.get(key, UNSET)) for key in _DATA_PARAMS]
    input_paths = [str(params.get(key, UNSET)) for key in _INPUT_PARAMS]
    # A project's copy of the pipeline may write no fingerprints; DVC's stricter hashes stand in.
    fingerprints = {"data": hash_paths(*data_paths), "split": hash_paths("data/split")}
    fingerprints |= get_file_values("metrics", "results/fingerprints.json")
    if set(data_paths) == {UNSET}:  # data.seed regenerates the demo, which counts as a new split
        fingerprints["data"] = "letters"
    output_hashes = {path: file_hashes.get(Path(path).resolve()) for path in (PREDICTIONS, FOLDS)}
    return Experiment(
        name,
        "done",
        params,
        metrics,
        code=hash_paths("src", "stages"),
        data=fingerprints["data"],
        split=fingerprints["split"],
        inputs=hash_paths(*input_paths),
        files={
            path: cache_directory / md5[:2] / md5[2:] for path, md5 in output_hashes.items() if md5
        },
    )


def _read_lock_file(revision: str) -> tuple[dict[str, Any], dict[Path, str]]:
    """Return the params and the file hashes in dvc.lock at the Git `revision`.

    These are the params that the run used, even if params.yaml was edited afterwards.
    """
    command = ["git", "show", f"{revision}:./dvc.lock"]
    content = subprocess.run(command, capture_output=True, check=False).stdout
    lock = yaml.load(content, yaml.CSafeLoader) or {}  # ten times as fast as `safe_load`
    params: dict[str, Any] = {}
    file_hashes = {}
    for stage in lock.get("stages", {}).values():
        params = _flatten_dict(stage.get("params", {}).get("params.yaml", {})) | params
        for file in (*stage.get("deps", ()), *stage.get("outs", ())):
            file_hashes[Path(file["path"]).resolve()] = file.get("md5")
    return params, file_hashes


def _flatten_dict(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `nested` by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flatten_dict(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat

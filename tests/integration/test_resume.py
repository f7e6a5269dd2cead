"""A resumed stage writes the outputs of an uninterrupted one, and reuses only its own state."""

import shutil
import signal
import sys
import time
from itertools import count

import numpy as np
import pytest
from support import (
    ROOT,
    STAGES,
    get_tiny_overrides,
    read_directory_bytes,
    run,
    run_stages,
    set_params,
    start,
    until,
)

from gzsl.config.params import load_params
from gzsl.datasets import shards
from gzsl.encoders import shard_extraction
from gzsl.errors import GzslError
from gzsl.io.files import write_text
from gzsl.runtime import training_loop
from gzsl.runtime.checkpoint import open_resume_directory
from gzsl.runtime.resume_key import compute_resume_key


class Crash(BaseException):
    pass


def crash_after(monkeypatch, owner, name, crash_calls):
    """Raise `Crash` after each call of `owner.name` whose 1-based number is in `crash_calls`.

    Return the call counter.
    """
    original = getattr(owner, name)
    counter = count(1)

    def call_and_crash(*arguments):
        original(*arguments)
        if next(counter) in crash_calls:
            raise Crash

    monkeypatch.setattr(owner, name, call_and_crash)
    return counter


def count_crashes_until_success(directory, changes, stage):
    for crash_count in count():
        try:
            run_stages(directory, changes, [stage])
        except Crash:
            continue
        return crash_count


def test_every_loop_resumes_exactly(trained, tmp_path, shapes, weights, monkeypatch):
    monkeypatch.setattr(training_loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    crash_calls = {
        1,
        3,
        *map(int, np.random.default_rng(0).choice(np.arange(4, 58), 8, replace=False)),
    }
    step_counter = crash_after(monkeypatch, training_loop.TrainingLoop, "advance", crash_calls)
    changes = get_tiny_overrides(weights) | {"data.path": "shapes"}
    assert sum(count_crashes_until_success(tmp_path, changes, stage) for stage in STAGES) == len(
        crash_calls
    )
    fit_steps = 2 * 8 + 4 * 10  # 2 hybrids and 4 softmaxes, for the evaluated and released model
    assert next(step_counter) - 1 == 2 + 1 + 2 * fit_steps  # no step was repeated
    for directory in ("data", "models", "results"):
        assert read_directory_bytes(tmp_path / directory) == read_directory_bytes(
            trained / directory
        )
    assert not list(tmp_path.glob(".resume/*"))


def test_resumed_extraction_reuses_its_shards(tmp_path, shapes, weights, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 50)
    changes = get_tiny_overrides(weights) | {"data.path": str(shapes)}
    uninterrupted = run_stages(tmp_path / "uninterrupted", changes, until("extract pretrained"))
    shard_counter = crash_after(monkeypatch, shard_extraction, "write_shard", {1, 3})
    run_stages(tmp_path, changes, until("split"))
    assert count_crashes_until_success(tmp_path, changes, "extract pretrained") == 2
    assert next(shard_counter) - 1 == 4
    assert read_directory_bytes(tmp_path / "data") == read_directory_bytes(uninterrupted / "data")


def test_key_depends_on_params_data_and_code(trained, tmp_path, weights):
    for source in (trained / "data", ROOT / "src", ROOT / "stages"):
        shutil.copytree(source, tmp_path / source.name)
    shutil.copy(ROOT / "dvc.yaml", tmp_path)
    weights_path = shutil.copy(weights, tmp_path)

    def compute_key(changes, stage_name="train_lowres"):
        params = load_params(changes=get_tiny_overrides(weights_path) | changes)
        return compute_resume_key(tmp_path, tmp_path, stage_name, params)

    keys = [
        compute_key({}),
        compute_key({"train_lowres.rate": 1}),
        compute_key({"backbone.seed": 1}),
        compute_key({}, "extract@pretrained"),
    ]
    assert compute_key({"hybrid.steps": 3, "runtime.workers": 1, "runtime.processes": 2}) == keys[0]

    nested_module = tmp_path / "src/gzsl/finetune/nested/package/new.py"
    bytecode_directory = nested_module.with_name("__pycache__")
    bytecode_directory.mkdir(parents=True)
    (bytecode_directory / "new.pyc").write_text("")
    assert compute_key({}) == keys[0]

    for dependency in (
        "data/split/images.sha256",
        "data/tuning_classes.sha256",
        "data/features/pretrained/part-000000.parquet",
        weights_path,
        "src/gzsl/finetune/train_step.py",
        "src/gzsl/runtime/training_loop.py",
        nested_module,
    ):
        (tmp_path / dependency).write_text("edited")
        keys.append(compute_key({}))
    assert len(set(keys)) == len(keys)


def test_parallel_jobs_get_separate_directories_that_success_deletes(tmp_path):
    with (
        pytest.raises(Crash),
        open_resume_directory(tmp_path, "job", lambda: "old", True) as abandoned,
    ):
        raise Crash
    with open_resume_directory(tmp_path, "job", lambda: "new", True) as first:
        with open_resume_directory(tmp_path, "job", lambda: "new", False) as second:
            assert len({abandoned, first, second}) == 3
        assert abandoned.exists()
        with open_resume_directory(tmp_path, "job", lambda: "other", True):
            pass
        assert first.exists()
        assert not abandoned.exists()
    assert not list(tmp_path.iterdir())


def test_temporary_files_of_killed_runs_are_deleted(tmp_path):
    script = """import os, pathlib, gzsl.io.files
with gzsl.io.files.atomic_write(pathlib.Path("a")): os._exit(9)"""
    run(tmp_path, sys.executable, "-c", script, check=False)
    write_text(tmp_path / "b", "")
    assert len(list(tmp_path.glob(".partial-*"))) == 1
    write_text(tmp_path / "a", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("stage", ["extract tuned", "train_lowres", "train_classifier"])
def test_full_disk_keeps_the_last_results(trained, tmp_path, stage):
    """A limit on file size makes writes fail part-way, as a full disk does."""
    project = shutil.copytree(trained, tmp_path / "project")
    limited_command = f"ulimit -f 8; PYTHONPATH={ROOT} exec python -B -m stages.{stage}"
    output = run(project, "sh", "-c", limited_command, check=False)
    assert "error: " in output
    assert "File too large" in output
    assert "Traceback" not in output
    for directory in ("shapes", "data", "models", "results"):
        assert read_directory_bytes(project / directory) == read_directory_bytes(
            trained / directory
        )


@pytest.mark.parametrize(
    ("section", "stage"),
    [("train_lowres",) * 2, ("hybrid", "train_hybrid"), ("train_classifier",) * 2],
)
def test_divergence_names_the_rate(trained, tmp_path, section, stage):
    project = shutil.copytree(trained, tmp_path / "project")
    with pytest.raises(GzslError, match=f"no longer finite.*lower {section}.rate"):
        run_stages(project, {f"{section}.rate": 1e37}, [stage])


@pytest.mark.slow
def test_sigint_prints_no_traceback_and_keeps_the_last_results(trained, tmp_path):
    project = shutil.copytree(trained, tmp_path / "project")
    for name in ("stages", "dvc.yaml"):
        (project / name).symlink_to(ROOT / name)
    set_params(project, {"hybrid.steps": 10**6})
    # A shell's background job ignores the signal, and the stage would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with start(project, sys.executable, "-m", "stages.train_hybrid") as stage:
        while stage.poll() is None and not list(project.glob(".resume/*/*")):
            time.sleep(0.05)
        stage.send_signal(signal.SIGINT)
        output = stage.communicate(timeout=60)[0]
    assert output.strip().endswith("interrupted")
    assert "Traceback" not in output
    assert read_directory_bytes(project / "models") == read_directory_bytes(trained / "models")

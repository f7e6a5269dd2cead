"""Kill the pipeline at seeded random times and compare its outputs: python -m benchmarks.kills"""

import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

from benchmarks.measuring import ENVIRONMENT, measure_command
from benchmarks.projects import prepare_project, write_tiny_vit
from gzsl.io.files import hash_file

_SMALL_RUN_OVERRIDES = {
    "demo.images_per_class": 20,
    "demo.size": 32,
    "train_lowres.size": 32,
    "finetune_highres.size": 48,
    "finetune_highres.epochs": 2,
}
# Module, constant and value. With these, a short run has many checkpoints and shards.
_PATCHED_CONSTANTS = (
    ("runtime/training_loop.py", "CHECKPOINT_INTERVAL_SECONDS", 0.5),
    ("datasets/shards.py", "SHARD_ROWS", 256),
)
_KILL_COUNT = 30
_MAX_TIMEOUT = 14  # seconds


def outputs(project: Path) -> dict[Path, str]:
    """Return the hash of every file that a run leaves in `project`, temporary files included."""
    return {
        path.relative_to(project): hash_file(path)
        for directory_name in ("data", "models", "results", ".resume")
        for path in (project / directory_name).rglob("*")
        if path.is_file()
    }


def run_with_kills(project: Path, timeouts: list[float], command: str) -> Counter[str]:
    """Restart `command` in `project` until it succeeds, sending SIGKILL at each timeout.

    `timeouts` are in seconds. Each kill pops the last one, and an empty list means no timeout.
    Return the number of kills by stage (`DVC` before the first stage), and the counts `resumed`
    and `DVC repaired`. Raise `RuntimeError` if the command fails for another reason.
    """
    event_counts: Counter[str] = Counter()
    while True:
        process = subprocess.Popen(
            command.split(),
            cwd=project,
            env=ENVIRONMENT,
            process_group=0,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        try:
            output = process.communicate(timeout=timeouts[-1] if timeouts else None)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0]
        event_counts["resumed"] += output.count("resuming from")
        if process.returncode == 0:
            return event_counts
        if process.returncode == -signal.SIGKILL:
            timeouts.pop()
            started_stages = re.findall(r"Running stage '(.*)'", output)
            event_counts[started_stages[-1] if started_stages else "DVC"] += 1
        elif _remove_stale_dvc_files(project):
            event_counts["DVC repaired"] += 1
        else:
            raise RuntimeError(f"`{command}` exited with status {process.returncode}:\n{output}")


def _remove_stale_dvc_files(project: Path) -> bool:
    """Remove the locks and empty run-cache entries that block DVC after a kill.

    Return whether there were any. docs/scaling.md describes them.
    """
    locks = list(project.glob(".git/**/*.lock"))
    locks += (path for path in project.glob(".dvc/tmp/rwlock") if not path.stat().st_size)
    empty_directories = [
        path for path in project.glob(".dvc/cache/runs/*/*/") if not any(path.iterdir())
    ]
    for lock in locks:
        lock.unlink()
    for directory in empty_directories:
        directory.rmdir()
    return bool(locks or empty_directories)


def _prepare_template_project(directory: Path) -> Path:
    """Create and commit a small project with `_PATCHED_CONSTANTS` in `directory`."""
    project = prepare_project(
        directory / "template", _SMALL_RUN_OVERRIDES | write_tiny_vit(directory)
    )
    for module, name, value in _PATCHED_CONSTANTS:
        path = project / "src/gzsl" / module
        source, match_count = re.subn(rf"(?m)^{name} = \d+", f"{name} = {value}", path.read_text())
        if not match_count:
            raise RuntimeError(f"{module} does not define {name}: update _PATCHED_CONSTANTS")
        path.write_text(source)
    measure_command(["git", "commit", "-am", "Shrink"], project)
    return project


def main() -> None:
    rng = random.Random(0)
    timeouts = [rng.uniform(0, _MAX_TIMEOUT) for _ in range(_KILL_COUNT)]
    with tempfile.TemporaryDirectory() as temp_name:
        directory = Path(temp_name)
        template = _prepare_template_project(directory)
        reference_project = shutil.copytree(template, directory / "reference")
        measure_command(["dvc", "repro"], reference_project)
        expected_hashes = outputs(reference_project)
        commands = cycle(["dvc repro", "dvc exp run"])
        while timeouts:
            project = shutil.copytree(template, directory / str(len(timeouts)))
            command = next(commands)
            event_counts = run_with_kills(project, timeouts, command)
            mismatches = outputs(project).items() ^ expected_hashes.items()
            differing_paths = sorted({str(path) for path, _ in mismatches})
            print(f"{command}: {dict(event_counts)}; files that differ: {differing_paths}")


if __name__ == "__main__":
    main()

"""Wall time and peak memory of a command in a subprocess, on Linux."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
type Command = Sequence[object]

# A child inherits its parent's peak resident size, so a small wrapper starts the command.
_WRAPPER_SCRIPT = """import resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)"""


@dataclass(frozen=True)
class Measurement:
    """The resources that one command used."""

    seconds: float
    gigabytes: float  # peak resident memory of the largest process
    validation_h: float | None = None  # only for workloads that train a model


def measure_command(command: Command, working_directory: Path = ROOT) -> Measurement:
    """Run `command` in `working_directory`, and return its wall time and peak memory.

    If its last line of output is from `print_timing`, that time replaces the time of the whole
    process. Exit with the end of the command's output if it fails.
    """
    with tempfile.NamedTemporaryFile("r") as memory_file:
        arguments = [sys.executable, "-Sc", _WRAPPER_SCRIPT, memory_file.name, *map(str, command)]
        start_time = time.perf_counter()
        process = subprocess.run(
            arguments, cwd=working_directory, env=ENVIRONMENT, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start_time
        if process.returncode:
            output = process.stdout[-2000:] + process.stderr[-4000:]
            sys.exit(f"{command} failed with exit status {process.returncode}:\n{output}")
        gigabytes = int(memory_file.read()) * 1024 / 1e9
    last_line = process.stdout.strip().rpartition("\n")[2]
    if last_line.startswith('{"seconds"'):
        return Measurement(gigabytes=gigabytes, **json.loads(last_line))
    return Measurement(seconds, gigabytes)


def measure_interleaved(commands: Sequence[Command], round_count: int) -> list[Measurement]:
    """Run `commands` in turn `round_count` times, and return the fastest measurement of each."""
    rounds = [[measure_command(command) for command in commands] for _ in range(round_count)]
    return [
        min(measurements, key=lambda measurement: measurement.seconds)
        for measurements in zip(*rounds, strict=True)
    ]


def print_timing(seconds: float, validation_h: float | None = None) -> None:
    """Print a workload's own timing as the JSON line that `measure_command` parses."""
    print(json.dumps({"seconds": seconds, "validation_h": validation_h}))


def time_workload(
    workload: Callable[[], object], warm_up: Callable[[], object] | None = None
) -> None:
    """Call `warm_up` if given, then time `workload` and print the result with `print_timing`."""
    if warm_up is not None:
        warm_up()
    start_time = time.perf_counter()
    workload()
    print_timing(time.perf_counter() - start_time)


def dispatch_workload(workloads: Mapping[str, Callable[..., None]]) -> None:
    """Call the workload that the first command-line argument names, with the other arguments."""
    name, *arguments = sys.argv[1:]
    workloads[name](*arguments)

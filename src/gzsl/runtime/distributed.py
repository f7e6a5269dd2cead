"""Multi-process jobs over torch.distributed. The collectives are no-ops in a single process."""

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gzsl.config.params import Params
from gzsl.config.runtime import RuntimeSettings
from gzsl.runtime.device import Runtime
from gzsl.runtime.startup import exit_with_parent

_TIMEOUT = timedelta(hours=12)  # for a slow rank; a terminated rank is detected immediately
_RENDEZVOUS_PORT = 29400


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_main_process() -> bool:
    """Return whether this process is rank 0, which writes the shared outputs."""
    return not _is_distributed() or dist.get_rank() == 0


def get_rank_slice() -> slice:
    """Return the slice `rank::world_size`, which selects this process's part of a sequence."""
    if not _is_distributed():
        return slice(None)
    return slice(dist.get_rank(), None, dist.get_world_size())


def all_reduce_sum(values: torch.Tensor) -> None:
    """Replace `values`, in place, by their sum over all ranks."""
    if _is_distributed():
        dist.all_reduce(values)


def barrier() -> None:
    """Block until all ranks have called this function."""
    all_reduce_sum(torch.zeros(1))


def compute_and_broadcast[Result](compute: Callable[[], Result]) -> Result:
    """Call `compute` on rank 0, and return its picklable result on every rank.

    Rounding differs between machines, so ranks that each computed a decision could diverge.
    """
    objects: list[Any] = [compute() if is_main_process() else None]
    if _is_distributed():
        dist.broadcast_object_list(objects)
    result: Result = objects[0]
    return result


def run_distributed(job: Callable[[Params], None]) -> Callable[[Params], None]:
    """Wrap `job` so that it runs on `runtime.processes * runtime.nodes` ranks.

    Under torchrun, the wrapper joins the process group. Otherwise it calls `job` directly for
    one rank, and re-executes the current command under torchrun for several.
    """

    def run_job(params: Params) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _run_in_process_group(job, params)
        elif params.runtime.processes * params.runtime.nodes == 1:
            job(params)
        else:
            _exec_torchrun(params.runtime)

    return run_job


def _run_in_process_group(job: Callable[[Params], None], params: Params) -> None:
    exit_with_parent(os.getppid())
    device = Runtime.from_settings(params.runtime).device
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    job(params)
    barrier()
    dist.destroy_process_group()


def _exec_torchrun(settings: RuntimeSettings) -> NoReturn:
    """Replace this process by torchrun, which runs the same interpreter arguments on each rank."""
    rendezvous_options = ["--standalone", "--local-addr=127.0.0.1"]
    if settings.nodes > 1:
        endpoint = settings.rendezvous or f"{socket.getfqdn()}:{_RENDEZVOUS_PORT}"
        rendezvous_options = [
            f"--nnodes={settings.nodes}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={endpoint}",
        ]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    command = [
        *shlex.split(settings.launcher),
        *torchrun,
        *rendezvous_options,
        f"--nproc-per-node={settings.processes}",
        *sys.orig_argv[1:],
    ]
    threads_per_rank = max(1, torch.get_num_threads() // settings.processes)
    environment = {"OMP_NUM_THREADS": str(threads_per_rank)} | os.environ
    # On Windows, exec returns to the parent immediately, so DVC would consider the stage complete.
    if sys.platform == "win32":
        sys.exit(subprocess.call(command, env={"USE_LIBUV": "0"} | environment))
    os.execvpe(command[0], command, environment)

"""Thread pools that divide torch's intra-op threads among their workers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

_THREAD_COUNT_LOCK = threading.Lock()
_LARGE_BLOCK_BYTES = 31 * 2**20  # glibc does not adapt its thresholds to blocks above 32 MiB
_PREFETCHED_TASKS_PER_WORKER = 2


def get_thread_count() -> int:
    """Return torch's intra-op thread count for the calling thread."""
    with _THREAD_COUNT_LOCK:
        return torch.get_num_threads()


@contextmanager
def open_thread_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `worker_count` threads, each with an equal share of the intra-op threads.

    For small tensors, one task per core is faster than parallelizing each operator over all
    cores. On exit, pending tasks are cancelled and running tasks are awaited.
    """
    _raise_malloc_trim_threshold()
    threads_per_worker = max(1, get_thread_count() // worker_count)
    pool = ThreadPoolExecutor(
        worker_count, initializer=_set_worker_thread_count, initargs=(threads_per_worker,)
    )
    try:
        # Start all workers now, so that no initializer changes a thread count later.
        start_barrier = threading.Barrier(worker_count)
        list(pool.map(lambda _: start_barrier.wait(), range(worker_count)))
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_map[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], worker_count: int
) -> Iterator[Result]:
    """Yield `function(task)` for each of `tasks`, in order, computed on `worker_count` threads.

    At most `2 * worker_count` tasks are submitted ahead of the current result, which bounds the
    memory use. An exception in `function` is raised at the position of its task. Closing the
    iterator cancels the pending tasks.
    """
    buffer_size = _PREFETCHED_TASKS_PER_WORKER * worker_count
    with open_thread_pool(worker_count) as pool:
        yield from pool.map(function, tasks, buffersize=buffer_size)


@cache
def _raise_malloc_trim_threshold() -> None:
    """Allocate and free one large block, so that glibc retains freed memory for reuse.

    glibc returns free memory to the kernel once it exceeds twice the largest block freed so far
    (mallopt(3)). With only small tensors that happens after every layer of a network, and the
    resulting page faults take a fifth of the run time.
    """
    bytes(_LARGE_BLOCK_BYTES)


def _set_worker_thread_count(thread_count: int) -> None:
    """Set torch's intra-op thread count for the calling thread only.

    `torch.set_num_threads` also sets the default of threads that start later, so a temporary
    thread restores that default.
    """
    with _THREAD_COUNT_LOCK:
        default_count = torch.get_num_threads()
        restoring_thread = threading.Thread(target=torch.set_num_threads, args=[default_count])
        torch.set_num_threads(thread_count)
        restoring_thread.start()
        restoring_thread.join()

"""Thread pools: prefetching, intra-op thread counts, random seeds and memory reuse."""

import mmap
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import ENVIRONMENT, QUICK_OVERRIDES, create_random_backbone, make_toy_features, run

from gzsl.encoders.extractor import Extractor
from gzsl.estimators import HybridClassifier
from gzsl.runtime.device import Runtime
from gzsl.runtime.threads import prefetch_map

TIMEOUT_SECONDS = 60


def test_prefetch_consumes_a_bounded_number_of_tasks():
    tasks = iter(range(1000))
    results = prefetch_map(str, tasks, 2)
    assert [next(results) for _ in range(3)] == ["0", "1", "2"]
    assert next(tasks) == 3 + 2 * 2
    results.close()


def test_prefetch_yields_in_order_while_later_tasks_are_running():
    second_finished = threading.Event()
    first_received = threading.Event()

    def run_task(index):
        if index == 1:
            second_finished.set()
        else:
            assert (second_finished if index == 0 else first_received).wait(TIMEOUT_SECONDS)
        return index

    results = prefetch_map(run_task, range(4), 2)
    assert next(results) == 0
    first_received.set()
    assert list(results) == [1, 2, 3]


def test_prefetch_raises_at_the_position_of_the_failed_task():
    results = prefetch_map(int, ["1", "invalid", "3"], 2)
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid"):
        next(results)


def test_discarding_the_iterator_stops_the_workers():
    initial_threads = set(threading.enumerate())
    results = prefetch_map(int, count(), 2)
    next(results)
    assert len(set(threading.enumerate()) - initial_threads) == 2
    del results
    assert set(threading.enumerate()) <= initial_threads


def test_unfinished_iterator_does_not_block_interpreter_exit():
    script = """import itertools
from gzsl.runtime.threads import prefetch_map
results = prefetch_map(int, itertools.count(), 2)
print(next(results))"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_pool_preserves_the_default_thread_count():
    def get_count_in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    initial_count = get_count_in_new_thread()
    unfinished_results = prefetch_map(int, range(99), 4)
    next(unfinished_results)
    assert get_count_in_new_thread() == initial_count
    thread_counts = prefetch_map(
        lambda _: torch.get_num_threads(), range(9), torch.get_num_threads()
    )
    assert set(thread_counts) == {1}
    unfinished_results.close()


@pytest.mark.parametrize("full_batches", [False, True])
def test_single_image_uses_all_threads_unless_batches_are_padded(full_batches, tmp_path):
    core_count = torch.get_num_threads()
    encoder = create_random_backbone("test_vit", tmp_path).with_size(32)
    runtime = Runtime(torch.device("cpu"), torch.float32, core_count)
    extractor = Extractor([encoder], runtime, full_batches)
    thread_counts = []
    extractor.encoders[0].register_forward_hook(
        lambda *_: thread_counts.append(torch.get_num_threads())
    )
    assert len(extractor([])) == 0
    extractor([Image.new("RGB", (32, 32))])
    assert thread_counts == [1 if full_batches else core_count]


def test_concurrent_fits_match_sequential_fits_with_the_same_seeds():
    features, labels, is_train, descriptors = make_toy_features()
    descriptor_frame = pd.DataFrame(descriptors).T  # one row per class

    def compute_scores(seed, class_descriptors=descriptor_frame):
        classifier = HybridClassifier(class_descriptors, QUICK_OVERRIDES | {"seed": seed})
        return classifier.fit(features[is_train], labels[is_train]).decision_function(features)

    initial_rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        concurrent_scores = list(pool.map(compute_scores, range(3)))
    sequential_scores = [compute_scores(seed, descriptors) for seed in range(3)]
    np.testing.assert_allclose(concurrent_scores, sequential_scores, atol=0.01)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests glibc's trim threshold")
def test_workers_reuse_freed_memory(tmp_path):
    script = """import resource, torch
from gzsl.runtime.threads import prefetch_map
initial_faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
list(prefetch_map(lambda _: len([torch.ones(2**18) for _ in range(16)]), range(100), 1))
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_faults)"""
    pages_per_task = 16 * 2**20 // mmap.PAGESIZE
    page_fault_count = int(run(tmp_path, sys.executable, "-c", script).split()[-1])
    assert page_fault_count < 10 * pages_per_task

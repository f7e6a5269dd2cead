"""The feature cache's key, size limit, eviction order and concurrent use."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from import_graph import collect_used_files

from gzsl.encoders.cache import EXTRACTION_CODE, CachedFeatures, FeatureCache, compute_encoder_key
from gzsl.encoders.open_clip_encoder import OpenClipEncoder
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.io.files import hash_file
from gzsl.io.language_files import LanguageFiles
from gzsl.runtime.device import Runtime

ENCODER_KEY = "0" * 32
FP32_RUNTIME = Runtime(torch.device("cpu"), torch.float32, 1)


def make_features(indices):
    return {f"{index:064x}": np.full(100, index, np.float32) for index in indices}


def write_pack(cache, features):
    CachedFeatures(cache, ENCODER_KEY, []).write(features)


def read_cached_features(cache, digests):
    return CachedFeatures(cache, ENCODER_KEY, digests).read(digests)


def compute_key_after_edit(encoder, file_name):
    """Return the encoder key that results if the source file `file_name` has another hash."""

    def hash_edited_file(path):
        return "edited" if path.name == file_name else hash_file(path)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("gzsl.encoders.cache.hash_file", hash_edited_file)
        return compute_encoder_key(encoder, FP32_RUNTIME)


def test_key_depends_on_weights_preprocessing_precision_and_code(weights):
    encoder = TimmEncoder.from_pretrained("test_vit", weights)
    keys = [compute_encoder_key(encoder, FP32_RUNTIME)]
    assert compute_encoder_key(encoder, replace(FP32_RUNTIME, workers=2)) == keys[0]
    keys.append(compute_encoder_key(encoder.with_size(32), FP32_RUNTIME))
    keys.append(compute_encoder_key(encoder, replace(FP32_RUNTIME, dtype=torch.bfloat16)))
    keys.append(compute_key_after_edit(encoder, "fusion.py"))
    keys.append(compute_key_after_edit(encoder, "timm_encoder.py"))
    encoder.network.norm.bias.data[0] += 1e-6
    keys.append(compute_encoder_key(encoder, FP32_RUNTIME))
    assert len(set(keys)) == len(keys)


def test_key_depends_only_on_the_code_of_the_encoders_library(language_model):
    encoder = OpenClipEncoder.from_pretrained(LanguageFiles.find(str(language_model)))
    key = compute_encoder_key(encoder, FP32_RUNTIME)
    assert compute_key_after_edit(encoder, "open_clip_encoder.py") != key
    assert compute_key_after_edit(encoder, "open_clip_tower.py") != key
    assert compute_key_after_edit(encoder, "timm_encoder.py") == key


def test_key_covers_the_extraction_code():
    imported_paths = set()
    for module_name in ("extractor", "timm_encoder"):
        collect_used_files(f"src/gzsl/encoders/{module_name}.py", imported_paths)
    modules = {path.removeprefix("src/gzsl/") for path in imported_paths if "__init__" not in path}
    # The key includes the encoder's module, the runtime's arithmetic and the weights separately.
    covered_separately = {"encoders/timm_encoder.py", "runtime/device.py", "io/hub.py"}
    without_effect_on_features = {
        "errors.py",
        "log.py",
        "io/atomic.py",
        "io/directory_swap.py",
        "io/files.py",
        "io/limits.py",
        "runtime/threads.py",
    }
    assert modules - covered_separately - without_effect_on_features == set(EXTRACTION_CODE)


@given(st.lists(st.sets(st.integers(0, 30), min_size=1), max_size=6), st.integers(0, 20_000))
def test_size_is_bounded_and_reads_are_correct(tmp_path_factory, writes, max_bytes):
    cache = FeatureCache(tmp_path_factory.mktemp("cache"), max_bytes)
    for indices in writes:
        write_pack(cache, make_features(indices))
        assert sum(path.stat().st_size for path in cache.directory.iterdir()) <= max_bytes
    expected = make_features(range(31))
    for digest, feature in read_cached_features(cache, expected).items():
        np.testing.assert_array_equal(feature, expected[digest])


def test_eviction_deletes_the_least_recently_used_pack_and_no_user_file(tmp_path):
    cache = FeatureCache(tmp_path, 10_000)
    packs = [make_features(range(start, start + 10)) for start in (0, 10, 20)]
    user_file = tmp_path / "user.features"
    user_file.write_bytes(bytes(20_000))
    stale_temp_directory = tmp_path / ".partial-0123abcd-x"
    stale_temp_directory.mkdir()
    for pack in packs[:2]:
        write_pack(cache, pack)
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    read_cached_features(cache, packs[0])
    write_pack(cache, packs[2])
    assert [len(read_cached_features(cache, pack)) for pack in packs] == [10, 0, 10]
    assert user_file.exists()
    assert not stale_temp_directory.exists()


def test_reads_are_correct_under_concurrent_writes_and_deletions(tmp_path):
    cache = FeatureCache(tmp_path / "cache", 30_000)

    def count_cache_hits(seed):
        rng = np.random.default_rng(seed)
        hit_count = 0
        for _ in range(60):
            start = int(rng.integers(12)) * 5
            expected = make_features(range(start, start + 10))
            cached = CachedFeatures(cache, ENCODER_KEY, expected)
            if rng.random() < 0.03:
                shutil.rmtree(cache.directory, ignore_errors=True)
            actual = cached.read(expected)
            for digest, feature in actual.items():
                np.testing.assert_array_equal(feature, expected[digest])
            hit_count += len(actual)
            cached.write(expected)
        return hit_count

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(count_cache_hits, range(4)))

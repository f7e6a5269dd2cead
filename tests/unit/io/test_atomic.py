"""An interrupted or concurrent write loses neither the old content nor another writer's files."""

import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from support import ROOT, read_directory_bytes

import gzsl
from gzsl.cli import main
from gzsl.encoders.cache import FeatureCache
from gzsl.errors import GzslError
from gzsl.io.atomic import atomic_write, recover_directory
from gzsl.io.files import atomic_directory, require_empty_directory, write_text

OLD_FILES = {Path(".hidden"): b"old", Path("a"): b"old a", Path("b"): b"old b"}
NEW_FILES = {Path("a"): b"new a", Path("c"): b"new c"}

# The forked children only rename files, so other threads of the test process cannot block them.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def write_directory(target, files):
    with atomic_directory(target) as temp_path:
        for name, content in files.items():
            (temp_path / name).write_bytes(content)


def inject_fault(monkeypatch, fault_index, fault):
    """Call `fault` at one point: index 2n is before rename number n, and 2n + 1 is after it."""
    indices = count()

    def wrap(rename):
        def rename_with_fault(*arguments, **options):
            if next(indices) == fault_index:
                fault()
            rename(*arguments, **options)
            if next(indices) == fault_index:
                fault()

        return rename_with_fault

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(function, fault_index):
    """Run `function` in a child process, and return whether it reached the fault."""

    def run_child():
        inject_fault(pytest.MonkeyPatch(), fault_index, kill_process)
        function()

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def has_complete_copy(root):
    return any(
        read_directory_bytes(directory) in (OLD_FILES, NEW_FILES) for directory in root.rglob("*/")
    )


@pytest.fixture(params=["sibling", "symlink", "working directory"])
def target(request, tmp_path, monkeypatch):
    write_directory(directory := tmp_path / "root/model", OLD_FILES)
    if request.param == "symlink":
        (tmp_path / "link").symlink_to(directory)
        return tmp_path / "link"
    if request.param == "working directory":
        monkeypatch.chdir(directory)
        return Path()
    return directory


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_exception_at_any_rename_restores_the_old_content(target, tmp_path, error_type):
    def raise_error():
        raise error_type

    results = []
    for fault_index in count():
        with pytest.MonkeyPatch.context() as monkeypatch:
            inject_fault(monkeypatch, fault_index, raise_error)
            try:
                write_directory(target, NEW_FILES)
                break
            except error_type:
                results.append(read_directory_bytes(target))
        assert not list(tmp_path.rglob(".partial-*"))
        write_directory(target, OLD_FILES)
    assert len(results) == (12 if target == Path() else 4)
    assert results == [OLD_FILES] * (len(results) - 1) + [NEW_FILES]


def test_kill_at_any_rename_is_rolled_back_by_the_next_write(target, tmp_path):
    results = []
    while run_until_killed(lambda: write_directory(target, NEW_FILES), len(results)):
        assert has_complete_copy(tmp_path / "root")
        with pytest.raises(ZeroDivisionError), atomic_directory(target):
            raise ZeroDivisionError
        assert not list(tmp_path.rglob(".partial-*"))
        results.append(read_directory_bytes(target))
        write_directory(target, OLD_FILES)
    assert len(results) == (12 if target == Path() else 4)
    assert results == [OLD_FILES] * (len(results) - 1) + [NEW_FILES]


def test_kill_during_the_rollback_preserves_the_old_content(target, tmp_path):
    before_last_rename = 10 if target == Path() else 2
    for fault_index in count():
        assert run_until_killed(lambda: write_directory(target, NEW_FILES), before_last_rename)
        was_killed = run_until_killed(lambda: recover_directory(target), fault_index)
        assert has_complete_copy(tmp_path / "root")
        recover_directory(target)
        assert read_directory_bytes(target) == OLD_FILES
        if not was_killed:
            break
    assert fault_index >= 2


def test_rollback_overwrites_no_file_created_after_the_kill(target, tmp_path, capsys):
    assert run_until_killed(lambda: write_directory(target, NEW_FILES), 1)
    target.resolve().mkdir(exist_ok=True)
    (target / ".hidden").write_bytes(b"created later")
    recover_directory(target)
    assert {path.read_bytes() for path in tmp_path.rglob(".hidden")} == {b"old", b"created later"}
    assert "holds the backup of an interrupted write" in capsys.readouterr().err


@pytest.mark.parametrize("in_place", [False, True])
def test_killed_overwrite_of_a_model_can_be_repeated(in_place, tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "tests/formats/3/model", tmp_path / "model")
    replacement = gzsl.load(ROOT / "tests/formats/3/model")
    if in_place:
        monkeypatch.chdir(directory)
    expected = read_directory_bytes(directory)
    assert run_until_killed(lambda: write_directory(directory, NEW_FILES), 1)
    old_name = gzsl.load(directory).classes_[0]
    assert read_directory_bytes(directory) == expected
    assert run_until_killed(lambda: write_directory(directory, NEW_FILES), 1)
    replacement.save(directory, overwrite=True)
    assert run_until_killed(lambda: write_directory(directory, NEW_FILES), 1)
    main(["rename-class", str(directory), old_name, "renamed", "-o", str(directory), "--overwrite"])
    assert "renamed" in gzsl.load(directory).classes_
    assert not list(tmp_path.rglob(".partial-*"))


def test_stale_temp_directory_does_not_make_a_directory_nonempty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_until_killed(lambda: write_directory(Path(), NEW_FILES), 0)
    require_empty_directory(Path())
    assert not list(tmp_path.iterdir())


def test_active_temp_directory_survives_another_write(target, tmp_path):
    with atomic_directory(target) as temp_path:
        (temp_path / "last").write_bytes(b"last")
        write_directory(target, NEW_FILES)
        assert not run_until_killed(lambda: write_directory(target, OLD_FILES), -1)
    assert read_directory_bytes(target) == {Path("last"): b"last"}
    assert not list(tmp_path.rglob(".partial-*"))


def test_files_added_during_a_write_are_kept_without_overwrite(target):
    write_directory(target, {})
    with pytest.raises(GzslError, match="would be lost"), atomic_directory(target, overwrite=False):
        write_directory(target, OLD_FILES)
    assert read_directory_bytes(target) == OLD_FILES


def test_concurrent_writers_all_succeed(target, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_directory, [target] * 40, [OLD_FILES, NEW_FILES] * 20))
    assert read_directory_bytes(target) in (OLD_FILES, NEW_FILES)
    assert not list(tmp_path.rglob(".partial-*"))


def test_cache_removes_only_stale_temp_directories(tmp_path):
    assert run_until_killed(lambda: write_text(tmp_path / "dead", ""), 0)
    with atomic_write(tmp_path / "alive") as temp_path:
        temp_path.write_text("alive")
        for path in tmp_path.iterdir():
            os.utime(path, (1, 1))
        FeatureCache(tmp_path, 1000).evict_packs()
    assert [path.name for path in tmp_path.iterdir()] == ["alive"]

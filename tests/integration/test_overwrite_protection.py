"""Commands do not overwrite a user's files, and do not write into the pipeline's outputs."""

import os
import shutil
import stat
import threading

import pytest
import yaml
from support import ROOT

import gzsl
from gzsl.cli import main
from gzsl.config.defaults import read_defaults
from gzsl.config.params import load_params
from gzsl.errors import GzslError
from gzsl.io.pipeline_outputs import require_outside_pipeline


@pytest.fixture
def predict(trained):
    def run_predict(output, *options, image="shapes/images/=1+1/0.png"):
        arguments = [trained / "models/gzsl", trained / image, "-o", output, *options]
        main(["predict", *map(str, arguments)])

    return run_predict


@pytest.mark.parametrize("content", ["class,legs\ncat,4\n", "path,predicted,probability,checked\n"])
def test_predict_requires_overwrite_for_an_unrelated_table(predict, tmp_path, content):
    (table := tmp_path / "classes.csv").write_text(content)
    with pytest.raises(SystemExit, match="--overwrite"):
        predict(table)
    assert table.read_text() == content
    predict(table, "--overwrite")
    assert table.read_text().startswith("path,predicted,probability,familiar\n")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_predict_replaces_its_previous_output_unless_it_fails(predict, tmp_path, suffix):
    predict(output := tmp_path / f"out.{suffix}", "--top", "2")
    original_content = output.read_bytes()
    with pytest.raises(SystemExit, match="could not be read"):
        predict(output, image="absent.png")
    assert output.read_bytes() == original_content
    predict(output)
    assert len(output.read_bytes()) < len(original_content)


def test_predict_writes_through_symlinks_and_pipes(predict, tmp_path):
    (link := tmp_path / "link.csv").symlink_to(target := tmp_path / "target.csv")
    predict(link)
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    predict(pipe)
    reader.join(10)
    assert (link.is_symlink(), pipe.is_fifo(), received) == (True, True, [target.read_text()])


@pytest.mark.parametrize("name", ["backbone.py", "model.json", "classes.json"])
def test_overwrite_replaces_only_a_model(trained, tmp_path, name):
    (tmp_path / name).write_text('{"format": "layers"}')
    with pytest.raises(GzslError, match=f"{name}.*would be lost"):
        gzsl.load(trained / "models/gzsl").save(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_saving_into_a_pipeline_output_is_rejected(trained, tmp_path):
    shutil.copy(ROOT / "dvc.yaml", tmp_path)
    model = gzsl.load(trained / "models/gzsl")
    for relative_path in ("models/gzsl", "data/features/tuned/custom"):
        with pytest.raises(GzslError, match="next `dvc repro` would replace"):
            model.save(tmp_path / relative_path, overwrite=True)
    model.save(tmp_path / "models/gzsl-custom")


def test_a_stage_may_write_its_own_output(tmp_path, monkeypatch):
    stages = {
        "custom": {"cmd": "gzsl predict", "outs": ["a.csv"]},
        "x": {"cmd": "python -m stages.x", "outs": ["b"]},
    }
    (tmp_path / "dvc.yaml").write_text(yaml.safe_dump({"stages": stages}))
    require_outside_pipeline(tmp_path / "a.csv")
    with pytest.raises(GzslError, match="stage x"):
        require_outside_pipeline(tmp_path / "b")
    monkeypatch.setenv("DVC_STAGE", "x")
    require_outside_pipeline(tmp_path / "b")


def test_export_to_the_working_directory(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(
        [
            "export",
            ".",
            f"--features={trained}/data/features/tuned",
            f"--split={trained}/data/split",
        ]
    )
    assert {path.name for path in tmp_path.iterdir()} == {"res101.mat", "att_splits.mat"}


def test_save_to_the_working_directory_respects_the_umask(trained, tmp_path, monkeypatch):
    model = gzsl.load(trained / "models/gzsl")
    original_umask = os.umask(0o022)
    monkeypatch.chdir(tmp_path)
    try:
        model.save(".")
        model.save(".", overwrite=True)
    finally:
        os.umask(original_umask)
    assert list(gzsl.load(".").classes_) == list(model.classes_)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o644}


def test_no_default_path_is_an_output():
    sections = read_defaults().values()
    values = [
        value for section in sections if isinstance(section, dict) for value in section.values()
    ]
    paths = [value for value in values if isinstance(value, str) and "/" in value]
    assert "data/unset" in paths
    for path in paths:
        require_outside_pipeline(ROOT / path)
    with pytest.raises(GzslError, match="stage demo"):
        require_outside_pipeline(ROOT / load_params().data.path)

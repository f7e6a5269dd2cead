"""The pipeline under DVC, with tiny settings, in a project that `gzsl init` created.

Tests that need the whole pipeline use the fixture `project` and are slow. The others use
`new_project` and stop at `split`, which does not import torch.
"""

import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support import (
    ROOT,
    draw_photos,
    draw_shapes,
    get_tiny_overrides,
    read_metrics,
    run,
    set_params,
)

import gzsl
from benchmarks.kills import outputs, run_with_kills
from gzsl.cli import main

STAGES_AFTER_BACKBONE = [
    "train_hybrid",
    "synthesize",
    "train_classifier",
    "release",
    "evaluate",
    "report",
]


def parse_executed_stages(output):
    """Return the stages that DVC's `output` shows as run, except `survey`, which always runs."""
    return [name for name in re.findall(r"Running stage '(.*)'", output) if name != "survey"]


@pytest.fixture
def new_project(tmp_path, weights):
    """A project in which no stage has run."""
    directory = tmp_path / "project"
    main(["init", str(directory)])
    set_params(directory, get_tiny_overrides(weights))
    return directory


@pytest.fixture(scope="module")
def reproduced_project(tmp_path_factory, weights):
    directory = tmp_path_factory.mktemp("project")
    main(["init", str(directory)])
    set_params(directory, get_tiny_overrides(weights))
    assert len(parse_executed_stages(run(directory, "dvc", "repro"))) == 16
    run(directory, "git", "add", "--all")
    run(directory, "git", "commit", "-m", "Run")
    return directory


@pytest.fixture
def project(reproduced_project, tmp_path):
    return shutil.copytree(
        reproduced_project, tmp_path / "project", ignore=shutil.ignore_patterns("tmp")
    )


@pytest.mark.slow
def test_second_run_does_nothing_with_other_workers_or_device(project):
    predictions = pd.read_parquet(project / "results/predictions.parquet")
    is_correct = predictions.label == predictions.predicted
    class_accuracies = is_correct.groupby([predictions.unseen, predictions.label]).mean()
    seen, unseen = 100 * class_accuracies.groupby("unseen").mean()
    assert unseen and seen
    assert read_metrics(project)["H"] == pytest.approx(
        2 * unseen * seen / (unseen + seen), abs=0.01
    )
    assert list(project.glob("src/**/__pycache__"))
    (project / "src/gzsl/datasets/__pycache__/new.pyc").write_text("")
    set_params(project, {"runtime.workers": 1, "runtime.device": "cpu"})
    assert not parse_executed_stages(run(project, "dvc", "repro"))
    run(project, "dvc", "plots", "show")
    assert (project / "dvc_plots/index.html").read_text().count("vegaEmbed") == 4


@pytest.mark.slow
def test_precision_reruns_extraction_and_is_compared(project):
    output = run(project, "dvc", "exp", "run", "-n", "bf16", "-S", "runtime.precision=bf16")
    assert {"extract@pretrained", "train_lowres", "train_hybrid"} <= set(
        parse_executed_stages(output)
    )
    assert "split" not in parse_executed_stages(output)
    assert "precision: bf16" in (project / "results/report.html").read_text("utf-8")
    rows = csv.DictReader(io.StringIO(run(project, "gzsl", "compare", "--format", "csv")))
    assert sorted(row["runtime.precision"] for row in rows) == ["auto", "bf16"]


@pytest.mark.slow
def test_killed_runs_resume_to_identical_outputs(project):
    expected = outputs(project)
    kill_delays = list(np.random.default_rng(0).uniform(1, 6, 4))
    shutil.rmtree(project / ".dvc/cache/runs")
    for directory in ("models", "results"):
        shutil.rmtree(project / directory)
    (project / "dvc.lock").unlink()
    stage_counts = run_with_kills(project, kill_delays, "dvc repro")
    assert set(stage_counts) - {"resumed"}
    assert outputs(project) == expected


@pytest.mark.slow
def test_custom_loss_from_the_docs_skips_tuning_and_loads_outside_the_project(project):
    page = (ROOT / "docs/experiments.md").read_text("utf-8")
    file, code = re.search(r"```python\n# (\S+)\n(.*?)```", page, re.S).groups()
    (project / file).write_text(code, "utf-8")
    command = shlex.split(re.search(r"(?m)^dvc exp run .*hybrid\.terms.*", page)[0])
    assert (
        parse_executed_stages(run(project, *command, "-S", "hybrid.rate=0.00001"))
        == STAGES_AFTER_BACKBONE
    )
    assert (pd.read_csv(project / "results/curves/train_hybrid.csv")[Path(file).stem] > 0).all()
    assert "validation.H" in run(project, "dvc", "metrics", "diff", "--all")
    expected = pd.read_parquet(project / "results/predictions.parquet")[:20]
    files = [project / "data/demo/letters" / path for path in expected.path]
    assert list(gzsl.load(project / "models/evaluated").predict(files)) == list(expected.predicted)


def test_edited_image_or_class_table_reruns_split(new_project, tmp_path):
    shapes = draw_shapes(tmp_path / "shapes")
    table = shutil.move(shapes / "classes.csv", tmp_path / "other.csv")
    set_params(new_project, {"data.path": str(shapes), "data.classes": str(table)})
    run(new_project, "dvc", "repro", "split")
    assert not list(new_project.glob("data/demo/**/*.png"))
    old_table = (new_project / "data/split/images.parquet").read_bytes()
    shutil.copy(shapes / "images/=1+1/0.png", shapes / "images/=1+1/1.png")
    assert parse_executed_stages(run(new_project, "dvc", "repro", "split")) == ["split"]
    assert (new_project / "data/split/images.parquet").read_bytes() != old_table
    table.write_text(table.read_text("utf-8").replace("False", "perhaps"), "utf-8")
    output = run(new_project, "dvc", "repro", check=False)
    assert "row 3: 'unseen' is 'perhaps'" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_unlabelled_images_retrain_no_network_and_a_removal_is_detected(project, tmp_path):
    pool = draw_shapes(tmp_path / "pool", 1)
    set_params(project, {"data.unlabelled": str(pool)})
    stages = parse_executed_stages(run(project, "dvc", "repro"))
    assert stages == ["split", "extract_unlabelled", *STAGES_AFTER_BACKBONE[2:]]
    (pool / "images/=1+1/0.png").unlink()
    assert parse_executed_stages(run(project, "dvc", "repro", "extract_unlabelled")) == [
        "extract_unlabelled"
    ]


@pytest.mark.slow
def test_queued_experiments_keep_their_code_and_failures_are_listed(project):
    source = project / "src/gzsl/pipeline/evaluate.py"
    original = source.read_text()
    source.write_text(original.replace("    details = ", '    metrics["zsl"] = -7\n    details = '))
    run(project, "dvc", "exp", "run", "--queue", "-n", "edited")
    source.write_text(original)
    run(project, "dvc", "exp", "run", "--queue", "-n", "broken", "-S", "train_classifier.steps=-1")
    run(project, "dvc", "exp", "run", "--run-all", "--jobs", 2)
    run(project, "dvc", "exp", "run", "--temp", "-n", "short", "-S", "train_classifier.steps=2")
    rows = csv.DictReader(io.StringIO(run(project, "gzsl", "compare", "--format", "csv")))
    rows_by_name = {row["experiments"]: row for row in rows}
    assert rows_by_name["edited"]["zsl"] == "-7.0" != rows_by_name["short"]["zsl"]
    assert rows_by_name["short"]["train_classifier.steps"] == "2"
    assert rows_by_name["edited"]["code"] != rows_by_name["short"]["code"]
    assert (rows_by_name["broken"]["state"], rows_by_name["broken"]["H"]) == ("failed", "–")
    (committed,) = rows_by_name.keys() - {"edited", "short", "broken"}
    assert rows_by_name[committed]["H"] == f"{read_metrics(project)['H']:.1f}"
    assert rows_by_name[committed]["H difference"] == "reference"
    assert (
        rows_by_name["edited"]["H interval"]
        == rows_by_name["edited"]["validation interval"]
        == "[+0.0, +0.0]"
    )


@pytest.mark.slow
def test_compare_distinguishes_datasets_by_content(project, tmp_path):
    shapes = draw_shapes(tmp_path / "shapes")
    command = ["dvc", "exp", "run", "-S", f"data.path={shapes}", "-n"]
    run(project, *command, "first")
    (table := shapes / "classes.csv").write_text(
        table.read_text("utf-8").replace(",sky", ",air"), "utf-8"
    )
    run(project, *command, "reworded")
    (shapes / "images/red on sky/0.png").unlink()
    run(project, *command, "fewer")
    rows = csv.DictReader(io.StringIO(run(project, "gzsl", "compare", "--format", "csv")))
    rows_by_name = {row["experiments"]: row for row in rows}
    first, reworded, fewer = (rows_by_name[name] for name in ("first", "reworded", "fewer"))
    assert first["data"] == reworded["data"] != fewer["data"]
    assert first["inputs"] != reworded["inputs"]


@pytest.mark.slow
def test_sharing_through_a_remote(project, tmp_path):
    run(project, "dvc", "remote", "add", "-d", "store", tmp_path / "remote")
    run(project, "git", "commit", "-am", "Add a remote")
    run(project, "dvc", "push")
    run(tmp_path, "git", "clone", project, "clone")
    run(tmp_path / "clone", "dvc", "pull", "models/gzsl")
    image = project / "data/demo/letters/images/ḱ/000.png"
    rows = [
        run(directory, "gzsl", "predict", "models/gzsl", image)
        for directory in (project, tmp_path / "clone")
    ]
    assert rows[0] == rows[1]
    assert rows[0].startswith(f"path,predicted,probability,familiar\n{image},")


def test_init_sets_the_data_path_and_rejects_a_non_empty_directory(tmp_path):
    (data := tmp_path / "my data: #1").mkdir()
    main(["init", str(tmp_path / "new"), "--data", str(data)])
    assert yaml.safe_load((tmp_path / "new/params.yaml").read_text())["data"]["path"] == str(data)
    assert not run(tmp_path / "new", "git", "status", "--porcelain")
    assert "split" in json.loads(run(tmp_path / "new", "dvc", "status", "--json"))
    with pytest.raises(SystemExit, match=r"not an empty (folder|directory)"):
        main(["init", str(tmp_path / "new")])


@pytest.mark.slow
def test_experiments_in_copies_share_the_cache(project):
    output = run(project, "dvc", "exp", "run", "--temp", "-S", "data.test_fraction=0.5")
    assert re.search(r"extracted (\S+) of", output)[1] == "0"
    assert not run(project, "git", "status", "--porcelain")


@pytest.mark.slow
def test_empty_class_directory_reruns_split_and_its_loss_is_an_error(
    new_project, tmp_path, language_model
):
    shutil.move(draw_photos(tmp_path / "photos"), new_project / "photos")
    set_params(new_project, {"data.path": "photos", "language.model": str(language_model)})
    run(new_project, "dvc", "add", "photos")
    run(new_project, "dvc", "repro", "split")
    (new_project / "photos/fox").mkdir()
    assert parse_executed_stages(run(new_project, "dvc", "repro", "split")) == ["split"]
    run(new_project, "dvc", "remote", "add", "-d", "store", tmp_path / "remote")
    run(new_project, "git", "add", "--all")
    run(new_project, "git", "commit", "-m", "Add a class")
    output = run(new_project, "dvc", "exp", "run", "--temp", "-S", "data.seed=1", "split")
    assert "1 unseen classes" in output
    run(new_project, "dvc", "push", "photos")
    run(tmp_path, "git", "clone", new_project, clone := tmp_path / "clone")
    run(clone, "dvc", "pull", "photos")
    assert "'fox' are missing" in run(clone, "dvc", "repro", "split", check=False)
    (clone / "photos/fox").mkdir()
    assert "1 unseen classes" in run(clone, "dvc", "repro", "split")


@pytest.mark.slow
def test_readme_command_accepts_any_path_and_detects_changes_behind_symlinks(new_project, tmp_path):
    shapes = draw_shapes(tmp_path / "zoë [2], photos")
    store = shutil.move(shapes / "images/red on sky", tmp_path / "store")
    (shapes / "images/red on sky").symlink_to(store)
    line = re.search(r"(?m)^dvc exp run .*data\.path.*", (ROOT / "README.md").read_text("utf-8"))[0]
    run(new_project, *shlex.split(line.replace("/path/to/my-photos", str(shapes))), "split")
    (store / "0.png").unlink()
    run(new_project, "dvc", "repro", "split")
    assert len(pd.read_parquet(new_project / "data/split/images.parquet")) == 159


def test_clone_with_autocrlf_has_the_same_bytes(new_project, tmp_path):
    run(new_project, "dvc", "repro", "survey")
    run(new_project, "git", "add", "--all")
    run(new_project, "git", "commit", "-m", "Run the survey")
    run(tmp_path, "git", "clone", "--config", "core.autocrlf=true", new_project, "clone")
    for name in ("stages/split.py", "src/gzsl/report/page.html", "data/unset", "data/survey.json"):
        assert (tmp_path / "clone" / name).read_bytes() == (new_project / name).read_bytes()

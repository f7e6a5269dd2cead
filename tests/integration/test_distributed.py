"""Two CPU processes over gloo on loopback give the same results as a single process."""

import shutil
import socket
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, get_tiny_overrides, read_directory_bytes, run, set_params, start

pytestmark = pytest.mark.slow
# A mock of srun, which runs the command twice on this machine, as two nodes.
LAUNCHER_SCRIPT = """import subprocess, sys
nodes = [subprocess.Popen(sys.argv[1:]) for _ in range(2)]
sys.exit(max(abs(node.wait()) for node in nodes))"""
BACKBONE_STAGES = ("extract pretrained", "train_lowres", "finetune_highres")


@pytest.fixture(scope="module")
def reference_project(tmp_path_factory, trained, weights):
    """A project with shards of 50 rows, and a last batch of one image, which leaves a rank idle."""
    directory = tmp_path_factory.mktemp("reference")
    for source in (ROOT / "src", ROOT / "stages", trained / "shapes", trained / "data/split"):
        shutil.copytree(
            source, directory / ("data/split" if source.name == "split" else source.name)
        )
    shutil.copy(ROOT / "dvc.yaml", directory)
    shards_path = directory / "src/gzsl/datasets/shards.py"
    shards_path.write_text(shards_path.read_text().replace("SHARD_ROWS = 2048", "SHARD_ROWS = 50"))
    shutil.copy(trained / "data/described.parquet", directory / "data")
    overrides = {"runtime.precision": "fp32", "train_lowres.batch_size": 13, "backbone.flip": True}
    set_params(
        directory,
        get_tiny_overrides(weights) | overrides | {"runtime.device": "cpu", "runtime.cache_gb": 0},
    )
    for stage in BACKBONE_STAGES:
        run(directory, sys.executable, "-m", *f"stages.{stage}".split())
    return directory


@pytest.fixture
def project(reference_project, tmp_path):
    ignore_outputs = shutil.ignore_patterns("features", "models", "results")
    return shutil.copytree(reference_project, tmp_path / "project", ignore=ignore_outputs)


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("scaled_setting", ["processes", "nodes"])
def test_two_ranks_match_a_single_process(reference_project, project, scaled_setting, free_port):
    overrides = {f"runtime.{scaled_setting}": 2}
    if scaled_setting == "nodes":
        (project / "launcher.py").write_text(LAUNCHER_SCRIPT)
        launcher = f"{sys.executable} launcher.py"
        overrides |= {"runtime.launcher": launcher, "runtime.rendezvous": f"127.0.0.1:{free_port}"}
    set_params(project, overrides)
    for stage in BACKBONE_STAGES[: 3 if scaled_setting == "processes" else 2]:
        run(project, sys.executable, "-m", *f"stages.{stage}".split())
        if stage.startswith("extract"):
            assert len(read_directory_bytes(project / "data/features")) == 4
            assert read_directory_bytes(project / "data/features") == read_directory_bytes(
                reference_project / "data/features"
            )
    for path in project.glob("models/*/*.safetensors"):
        expected_weights = load_file(reference_project / path.relative_to(project))
        torch.testing.assert_close(load_file(path), expected_weights, atol=2e-5, rtol=0)
    for path in project.glob("results/curves/*.csv"):
        expected_curve = pd.read_csv(reference_project / path.relative_to(project))
        np.testing.assert_allclose(pd.read_csv(path), expected_curve, rtol=1e-3)
    assert (project / "models/lowres/backbone.safetensors").exists()
    assert not list(project.glob(".resume/*"))


@pytest.mark.parametrize("killed_process", ["rank", "torchrun"])
def test_killing_one_process_terminates_all_ranks(reference_project, project, killed_process):
    shutil.copytree(reference_project / "data/features", project / "data/features")
    set_params(project, {"runtime.processes": 2, "train_lowres.epochs": 5000})
    with start(project, sys.executable, "-m", "stages.train_lowres") as stage:
        while stage.poll() is None and not list(project.glob(".resume/*/*")):
            time.sleep(0.1)
        ranks = psutil.Process(stage.pid).children()
        assert len(ranks) == 2
        (ranks[1] if killed_process == "rank" else stage).kill()
        stage.communicate(timeout=60)  # returns once no process holds the pipe
    assert stage.returncode
    assert not (project / "models/lowres").exists()

from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import ENVIRONMENT, draw_shapes, get_tiny_overrides, run_stages
from tiny_language import train_language_model

from benchmarks.projects import write_tiny_vit

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Keep the checksums of the tests' output files out of the user's state directory."""
    directory = str(tmp_path_factory.mktemp("state"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", directory)
        monkeypatch.setitem(ENVIRONMENT, "XDG_STATE_HOME", directory)
        yield


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Random weights for timm's tiny test ViT, so that no test downloads anything."""
    return Path(write_tiny_vit(tmp_path_factory.mktemp("weights"))["backbone.weights"])


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    return train_language_model(tmp_path_factory.mktemp("language model"))


@pytest.fixture
def shapes(tmp_path):
    return draw_shapes(tmp_path / "shapes")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, weights):
    """A project in which every stage has run, on the dataset in its `shapes` directory."""
    project = tmp_path_factory.mktemp("trained")
    draw_shapes(project / "shapes")
    return run_stages(project, get_tiny_overrides(weights) | {"data.path": "shapes"})

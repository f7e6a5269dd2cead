"""Loss terms and generators that are loaded as plugins."""

import sys

import numpy as np
import pytest
import torch
from support import QUICK_OVERRIDES, make_toy_features, read_directory_bytes

import gzsl
from gzsl.config.params import load_params
from gzsl.datasets.class_table.descriptors import build_numeric_recipe
from gzsl.datasets.schema import Classes
from gzsl.datasets.shards import Samples
from gzsl.errors import GzslError
from gzsl.hybrid import generators, terms
from gzsl.model.training import train_model
from gzsl.model_selection.folds import Problem

GENERATOR_SOURCE = """import torch
class Generator(torch.nn.Linear):
    def __init__(self, model):
        super().__init__(model.condition_width, model.width)
    def forward(self, conditions):
        mean = super().forward(conditions)
        return mean + 0.05 * torch.randn_like(mean)
"""
TERM_SOURCE = """from gzsl.hybrid.terms.base import Term
class Loss(Term):
    def forward(self, batch):
        return (batch.real - batch.synthetic).square().mean()
"""
X, Y, TRAIN, DESCRIPTORS = make_toy_features()


def fit_toy_model(**changes):
    """Return a model of the 24 seen classes, and all 30 classes. `changes` skip validation."""
    matrix = np.array(list(DESCRIPTORS.values()), np.float32)
    index = np.arange(30)
    names = np.array([f"{number:02}" for number in index], dtype=object)
    classes = Classes(
        names, index >= 24, index < 5, matrix, build_numeric_recipe(matrix).model_dump()
    )
    samples = Samples(X[TRAIN], Y[TRAIN], ((Y < 5) | (np.arange(len(Y)) % 5 == 0))[TRAIN])
    params = load_params(changes=QUICK_OVERRIDES)
    params = params.model_copy(update={"hybrid": params.hybrid.model_copy(update=changes)})
    problem = Problem.from_samples(samples, classes.select_rows(index < 24), 1)
    return train_model({"backbone": problem}, params).model, classes


@pytest.fixture
def uninstall_plugins(tmp_path, monkeypatch):
    """Install the generator `linear` and the term `distance`. Yield a function to remove them."""
    directory = tmp_path / "plugins"
    directory.mkdir()
    for package, name, code in (
        (generators, "linear", GENERATOR_SOURCE),
        (terms, "distance", TERM_SOURCE),
    ):
        (directory / f"{name}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(directory)])

    def uninstall():
        monkeypatch.undo()
        sys.modules.pop("gzsl.hybrid.generators.linear", None)
        sys.modules.pop("gzsl.hybrid.terms.distance", None)

    yield uninstall
    uninstall()


@pytest.mark.parametrize("anchor", ["gaussian", "none"])
def test_generator_plugin_is_used_and_its_model_loads_without_it(
    anchor, uninstall_plugins, tmp_path, capsys
):
    plugin_settings = {"generator": "linear", "terms": {"distance": 1.0}, "adversary": "none"}
    model, classes = fit_toy_model(
        method="generation", anchor=anchor, steps=150, rate=0.03, **plugin_settings
    )
    model.save(tmp_path / "model")

    def compute_zsl_accuracy(model):
        extended = model.add_encoded_classes(classes.select_rows(classes.unseen))
        predicted = extended.predict_top_k(X[Y >= 24], 1, "unseen")[0][:, 0]
        return (predicted == Y[Y >= 24]).mean()

    assert compute_zsl_accuracy(gzsl.load(tmp_path / "model")) > 0.8
    assert "stands in" not in capsys.readouterr().err
    uninstall_plugins()
    model_without_plugins = gzsl.load(tmp_path / "model")
    assert torch.equal(model_without_plugins.scores(X), model.scores(X))
    assert compute_zsl_accuracy(model_without_plugins) > 0.8
    assert "the Gaussian model stands in" in capsys.readouterr().err
    model_without_plugins.save(tmp_path / "resaved")
    assert read_directory_bytes(tmp_path / "resaved") == read_directory_bytes(tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"hybrid.terms.rankin": 1},
            r"no src/gzsl/hybrid/terms/rankin.py \(did you mean 'ranking'",
        ),
        ({"hybrid.generator": "../x"}, "there is no src/gzsl/hybrid/generators/"),
        ({"hybrid.generator": "published"}, "needs anchor none"),
    ],
)
def test_invalid_plugin_names_fail_validation(changes, message):
    with pytest.raises(GzslError, match=message):
        load_params(changes=changes)


def test_error_names_the_module_that_lacks_a_loss_class():
    with pytest.raises(GzslError, match=r"terms/ranking\.py must define a class called Loss"):
        fit_toy_model(terms={"ranking": 1.0})

"""Changes that must not rerun a stage, and similar changes that must.

DVC reruns a stage if a declared dependency or parameter has changed. The resume key hashes exactly
those, so these tests compare resume keys and need no DVC process.
"""

import shutil

import pytest
from support import (
    ROOT,
    draw_photos,
    get_tiny_overrides,
    read_directory_bytes,
    run_stages,
    set_params,
    until,
)

from gzsl.config.data import DEMO_DIRECTORY
from gzsl.config.params import load_params
from gzsl.pipeline.base.skipping import SkipReason, read_skip_reason
from gzsl.runtime.resume_key import compute_resume_key

EXTRACTION_STAGES = {"extract@pretrained", "extract_language"}
TUNING_STAGES = {"train_lowres", "finetune_highres"}


def compute_keys(project):
    params = load_params(project / "params.yaml")
    return {
        name: compute_resume_key(ROOT, project, name, params)
        for name in EXTRACTION_STAGES | TUNING_STAGES
    }


def find_stale_stages(project, changes):
    """Return the extraction and tuning stages that DVC would rerun after `changes`."""
    old_keys = compute_keys(project)
    run_stages(project, changes, until("describe"))
    return {name for name, key in compute_keys(project).items() if key != old_keys[name]}


def read_tuned_weights(project):
    return [
        (project / "models" / name / "backbone.safetensors").read_bytes()
        for name in ("lowres", "highres")
    ]


def assert_no_retuning(project, changes):
    """Assert that DVC would skip extraction and tuning, and that tuning would change no weight."""
    expected_weights = read_tuned_weights(project)
    assert not find_stale_stages(project, changes)
    run_stages(project, {}, ["train_lowres", "finetune_highres"])
    assert read_tuned_weights(project) == expected_weights


def replace_text(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")


@pytest.fixture
def table_project(tmp_path, shapes, weights, language_model):
    """A tuned project with a class table and a language model."""
    changes = {"data.path": "shapes", "language.model": str(language_model)}
    return run_stages(tmp_path, get_tiny_overrides(weights) | changes, until("finetune_highres"))


@pytest.fixture
def names_project(tmp_path, weights, language_model):
    """A tuned project without a class table, whose only unseen class has no images."""
    (draw_photos(tmp_path / "photos") / "fox").mkdir()
    changes = {"data.path": "photos", "language.model": str(language_model)}
    return run_stages(tmp_path, get_tiny_overrides(weights) | changes, until("finetune_highres"))


def test_moved_dataset_does_not_retune(table_project):
    shutil.move(table_project / "shapes", table_project / "moved")
    assert_no_retuning(table_project, {"data.path": "moved"})


def test_new_prompt_beside_a_table_does_not_retune(table_project):
    old_table = (table_project / "data/described.parquet").read_bytes()
    assert_no_retuning(table_project, {"language.prompt": "on {}"})
    assert (table_project / "data/described.parquet").read_bytes() != old_table


def test_new_prompt_without_a_table_retunes(names_project):
    assert find_stale_stages(names_project, {"language.prompt": "on {}"}) == TUNING_STAGES


def test_empty_class_directory_does_not_retune(names_project):
    old_table = (names_project / "data/described.parquet").read_bytes()
    (names_project / "photos/ant").mkdir()
    assert_no_retuning(names_project, {})
    assert (names_project / "data/described.parquet").read_bytes() != old_table


def test_edited_attribute_retunes_without_extraction(table_project):
    replace_text(table_project / "shapes/classes.csv", "False,red,black", "False,blue,black")
    assert find_stale_stages(table_project, {}) == TUNING_STAGES


def test_edited_image_reruns_extraction_and_tuning(table_project):
    directory = table_project / "shapes/images/red on sky"
    shutil.copy(directory / "0.png", directory / "1.png")
    assert find_stale_stages(table_project, {}) == EXTRACTION_STAGES | TUNING_STAGES


def test_edited_language_model_reruns_its_extraction(table_project, language_model):
    model_directory = shutil.copytree(language_model, table_project / "language model")
    run_stages(table_project, {"language.model": str(model_directory)}, until("describe"))
    with (model_directory / "open_clip_config.json").open("a") as file:
        file.write("\n")
    assert find_stale_stages(table_project, {}) == {"extract_language"}


@pytest.mark.parametrize("changes", [{"data.path": "photos"}, {"data.features": "features.npz"}])
def test_user_dataset_skips_the_demo(tmp_path, changes):
    run_stages(tmp_path, changes, ["demo"])
    assert read_skip_reason(tmp_path / DEMO_DIRECTORY) is SkipReason.USER_DATASET
    assert len(read_directory_bytes(tmp_path / DEMO_DIRECTORY)) == 1


@pytest.mark.parametrize("is_path_explicit", [False, True])
def test_demo_is_drawn_if_it_is_the_dataset(tmp_path, is_path_explicit):
    set_params(tmp_path, {"demo.images_per_class": 3, "demo.size": 32})
    changes = {"data.path": str(tmp_path / DEMO_DIRECTORY)} if is_path_explicit else {}
    run_stages(tmp_path, changes, ["demo"])
    assert read_skip_reason(tmp_path / DEMO_DIRECTORY) is None
    assert len(list((tmp_path / DEMO_DIRECTORY).glob("images/*/*.png"))) == 3 * 156

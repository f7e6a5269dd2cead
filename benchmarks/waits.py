"""Latency of commands and Python calls: python -m benchmarks.waits DIRECTORY MODEL [GROUP...]

DIRECTORY holds the dataset flowers102, and MODEL is a model directory with both encoders. The
output is a Markdown table for each group, with the rows of "Latency" in docs/speed.md.
"""

import argparse
import shutil
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from PIL import Image

import gzsl
from benchmarks.growth import simulate_features
from benchmarks.measuring import ROOT, Command, measure_command
from benchmarks.projects import STAGES, copy_sample_images, prepare_project
from gzsl.estimators import GaussianClassifier, HybridClassifier
from gzsl.report.markup import format_markdown_table

type _Rows = Iterator[list[str]]  # each row has a title, seconds and peak GB


def _time_command(title: str, command: Command, working_directory: Path = ROOT) -> list[str]:
    measurement = measure_command(command, working_directory)
    return [title, f"{measurement.seconds:.1f}", f"{measurement.gigabytes:.1f}"]


def _time_call(title: str, function: Callable[[], object]) -> list[str]:
    return [title, f"{timeit.timeit(function, number=1):.2f}", ""]


def _time_pipeline(data_directory: Path, model_directory: Path, temp_directory: Path) -> _Rows:
    """Time the pipeline and the experiment commands on the built-in letters."""
    project = prepare_project(temp_directory / "project", {})

    def time_shell(title: str, command_line: str) -> list[str]:
        return _time_command(title, ["sh", "-c", command_line], project)

    yield time_shell("the default run", "dvc repro")
    measure_command(["sh", "-c", "git add . && git commit -m Run"], project)
    yield time_shell("dvc repro with nothing to do", "dvc repro")
    title, seconds, _ = time_shell(
        "a 12-point sweep, two jobs",
        "dvc exp run --queue -S synthesize.spread=1,2,3 -S seed=1,2,3,4"
        " && OMP_NUM_THREADS=1 dvc exp run --run-all -j 2",
    )
    yield [title, seconds, ""]  # The queue's workers are detached, so their memory is not measured.
    yield time_shell(
        "a classifier setting, to the new report", "dvc exp run -S train_classifier.steps=140"
    )
    yield time_shell("gzsl compare, those 14 runs", "gzsl compare")
    yield time_shell("gzsl compare, again", "gzsl compare")
    yield time_shell("gzsl export", "gzsl export ../exported")
    yield time_shell("gzsl init", "gzsl init ../new")
    stage_modules = dict.fromkeys(stage.split()[0] for stage in STAGES)
    for module in ("demo", *stage_modules):
        yield time_shell(f"starting {module}", f"python -c 'import stages.{module}'")


def _time_inference(data_directory: Path, model_directory: Path, temp_directory: Path) -> _Rows:
    """Time the commands that do not modify a model."""
    yield _time_command("gzsl --help", ["gzsl", "--help"])
    dataset = data_directory / "flowers102"
    yield _time_command("gzsl check, 8,189 images", ["gzsl", "check", dataset])
    image_directory = copy_sample_images(data_directory, temp_directory / "large", 100)
    for path in image_directory.iterdir():
        # Without noise, an upscaled image is cheaper to decode than a real photograph.
        noise = Image.effect_noise((4000, 3000), 30).convert("RGB")
        Image.blend(Image.open(path).resize(noise.size), noise, 0.2).save(path, quality=90)
    yield _time_command(
        "gzsl predict, 100 photographs of 12 megapixels",
        ["gzsl", "predict", model_directory, image_directory],
    )


def _time_edits(data_directory: Path, model_directory: Path, temp_directory: Path) -> _Rows:
    """Time the commands that write an edited or exported model."""
    pool_directory = copy_sample_images(data_directory, temp_directory / "pool", 300)
    image_paths = sorted(pool_directory.iterdir())[:3]
    class_name = gzsl.load(model_directory).classes_[0]
    description = "a flower with many small petals"
    table_path = temp_directory / "new.csv"
    table_path.write_text("class\nedelweiss\ngentian\n")
    arguments_by_title: dict[str, Command] = {
        "add-class, by name": ["--name", "edelweiss"],
        "add-class, a table of two": [table_path],
        "describe-class": ["--name", class_name, "--description", description],
        "rename-class": [class_name, "other"],
        "remove-class": [class_name],
        "add-images, 3 photographs": [class_name, *image_paths],
        "adapt, 300 images": [pool_directory],
        "onnx": [],
    }
    for title, arguments in arguments_by_title.items():
        subcommand = title.partition(",")[0]
        command = ["gzsl", subcommand, model_directory, *arguments, "-o", temp_directory / title]
        yield _time_command(f"gzsl {title}", command)


def _time_python_api(data_directory: Path, model_directory: Path, temp_directory: Path) -> _Rows:
    """Time the model's methods and the estimators, in a process that has imported torch."""
    image_paths = sorted(copy_sample_images(data_directory, temp_directory / "pool", 100).iterdir())
    # Load a copy, since this process may have cached the hashes of the original's files.
    model_copy = shutil.copytree(model_directory, temp_directory / "model")
    yield _time_call("gzsl.load", partial(gzsl.load, model_copy))
    model = gzsl.load(model_copy)
    class_name = model.classes_[0]
    calls: dict[str, Callable[[], object]] = {
        "predict, a first image": partial(model.predict, image_paths[0]),
        "predict, another": partial(model.predict, image_paths[1]),
        "predict, 100": partial(model.predict, image_paths),
        "familiar, one": partial(model.familiar, image_paths[2]),
        "explain, one": partial(model.explain, image_paths[3]),
        "add_classes, a name": partial(model.add_classes, [{"class": "edelweiss"}]),
        "add_images, 3": partial(model.add_images, class_name, image_paths[:3]),
        "adapt, 100": partial(model.adapt, image_paths),
        "rename_class": partial(model.rename_class, class_name, "other"),
        "remove_classes": partial(model.remove_classes, class_name),
        "save": partial(model.save, temp_directory / "saved"),
    }
    for title, function in calls.items():
        yield _time_call(title, function)
    yield from _time_estimators(row_count=1000, class_count=20)
    yield from _time_estimators(row_count=100_000, class_count=1000)


def _time_estimators(row_count: int, class_count: int) -> _Rows:
    """Time `fit` on four fifths of the simulated classes, and `predict` on all rows."""
    features, labels, descriptors = simulate_features(row_count, class_count, 384)
    is_seen = labels < 0.8 * class_count
    for estimator_class in (GaussianClassifier, HybridClassifier):
        estimator = estimator_class(dict(enumerate(descriptors)))
        title = f"{estimator_class.__name__}, {row_count:,} rows"
        fit = partial(estimator.fit, features[is_seen], labels[is_seen])
        yield _time_call(f"{title}: fit", fit)
        yield _time_call(f"{title}: predict", partial(estimator.predict, features))


# Each takes the data directory, the model directory and an empty temporary directory.
_GROUPS: dict[str, Callable[[Path, Path, Path], _Rows]] = {
    "pipeline": _time_pipeline,
    "inference": _time_inference,
    "edits": _time_edits,
    "python": _time_python_api,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("groups", nargs="*", choices=list(_GROUPS), help="default: all")
    args = parser.parse_args()
    data_directory = args.directory.resolve()
    model_directory = args.model.resolve()
    for name in args.groups or _GROUPS:
        with tempfile.TemporaryDirectory() as temp_name:
            rows = list(_GROUPS[name](data_directory, model_directory, Path(temp_name)))
        print(format_markdown_table([name, "seconds", "peak GB"], rows), flush=True)


if __name__ == "__main__":
    main()

"""Rendering of the report as a self-contained HTML page and as a Markdown summary."""

import hashlib
import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any

import jinja2
import torch

from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE
from gzsl.io.files import hash_file, read_curve
from gzsl.model.model import Model
from gzsl.report import charts
from gzsl.report.charts import Chart, build_line_chart
from gzsl.report.markup import escape_markdown, format_markdown_table

_LIBRARIES = ("torch", "timm", "open_clip_torch", "numpy", "pillow", "pyarrow", "dvc")
_MAX_MARKDOWN_CONFUSIONS = 3
_MAX_MARKDOWN_NOTES = 5
_TUNING_STEP_TITLES = {
    "pretrained": "Pretrained",
    "lowres": "Trained at low resolution",
    "enlarged": "The same, enlarged",
    "highres": "Fine-tuned at high resolution",
    "half": "Half of the better one's change to the pretrained weights",
    "quarter": "A quarter of that change",
    "mean": "The mean of these weights, by their chances of being the best",
}


def add_language_note(summary: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Return the dataset `summary` with leading notes on the language model, if one was used."""
    if (language := model.classes.language) is None:
        return dict(summary)
    prompts = ", ".join(f"“{prompt}”" for prompt in language["prompts"])
    unseen_clause = ", so they are unseen only by this run" if model.classes.unseen.any() else ""
    notes = [
        f"The language model {Path(language['files']['place']).name} read the class names, as "
        f"{prompts}. It has met most classes on the web{unseen_clause}: do not set these figures "
        "beside those of methods without one. Plain zero-shot is that model alone, with "
        f"“{language['zero_shot']}”."
    ]
    for name, title in ((BACKBONE, "backbone"), (LANGUAGE, "language model's image tower")):
        if name not in model.experts:
            notes.append(f"The {title} added nothing in validation, and is left out of the model.")
    return {**summary, "notes": notes + summary["notes"]}


def build_tuning_rows(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a table row for each set of weights that the tuning `record` has validated."""
    return [
        {
            "title": _TUNING_STEP_TITLES[step],
            "size": record["low_size" if step == "lowres" else "high_size"],
            "H": validation_h,
            "gain": validation_h - record["H"]["pretrained"],
            "kept": step == record["kept"],
        }
        for step, validation_h in record["H"].items()
    ]


def build_training_charts(curves: Mapping[str, Path]) -> list[Chart]:
    """Return a loss chart for each stage that ran a step. `curves` are curve files by title."""
    loss_charts = []
    for title, path in curves.items():
        columns = read_curve(path)
        steps = columns.pop("step")
        columns.pop("accuracy", None)
        if steps[-1]:
            loss_terms = {name: values for name, values in columns.items() if name != "loss"}
            loss_charts.append(
                build_line_chart(title, "step", "loss", steps, loss_terms or columns)
            )
    return loss_charts


def build_seen_unseen_chart(path: Path, scores: Mapping[str, Any]) -> Chart | None:
    """Plot the seen–unseen curve at `path` and the operating point; None if H is unmeasured."""
    if scores["H"] is None:
        return None
    curve = read_curve(path)
    title = "The seen–unseen curve, and the point that calibration chose"
    chart = build_line_chart(
        title, "U, unseen accuracy", "S, seen accuracy", curve["U"], {"S": curve["S"]}
    )
    chart.marker = chart.x(scores["U"]), chart.y(scores["S"])
    return chart


def collect_provenance(
    data_files: Sequence[Path], code_directories: Sequence[Path]
) -> dict[str, str]:
    """Return the command, data and code hashes, library versions and hardware of this run."""
    sources = sorted(path for directory in code_directories for path in directory.rglob("*.py"))
    checksums = "".join(f"{hash_file(path)}  {path.as_posix()}\n" for path in sources)
    versions = [f"{library} {version(library)}" for library in _LIBRARIES]
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    instruction_set = torch.backends.cpu.get_cpu_capability()
    cpu = f"{os.cpu_count()} {platform.machine()} cores ({instruction_set})"
    return {
        "Command": "dvc repro",
        **{f"SHA-256 of {path.name}": hash_file(path) for path in data_files},
        "SHA-256 of the code": hashlib.sha256(checksums.encode()).hexdigest(),
        "Versions": ", ".join([f"Python {platform.python_version()}", *versions]),
        "Hardware": ", ".join([platform.system(), cpu, *gpus]),
    }


def render_html(content: Mapping[str, Any]) -> str:
    """Render page.html with the variables `content`. A missing variable raises `UndefinedError`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_metric"] = _format_metric
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template("page.html").render(**content, layout=charts)


def render_markdown(content: Mapping[str, Any]) -> str:
    """Render the advice, the main tables and the first notes of `content` as Markdown."""
    blocks = ["## Zero-shot results\n"]
    blocks += [
        f"**{title}.** {escape_markdown(' '.join(sentences))}\n"
        for title, sentences in content["advice"].items()
        if sentences
    ]
    score_table = content["scores"]
    if score_table.rows:
        rows = [[row.title, *starmap(_format_score_cell, row.cells)] for row in score_table.rows]
        blocks.append(format_markdown_table(["", *score_table.columns], rows))
    if content["tuning"]:
        rows = [
            [step["title"] + (" (kept)" if step["kept"] else ""), _format_metric(step["H"])]
            for step in content["tuning"]
        ]
        blocks.append(format_markdown_table(["Backbone", "validation H"], rows))
    if content["confusions"]:
        rows = [
            [entry.label, entry.predicted, f"{entry.count} of {entry.evaluated_count}"]
            for entry in content["confusions"][:_MAX_MARKDOWN_CONFUSIONS]
        ]
        blocks.append(format_markdown_table(["Class", "taken for", "images"], rows))
    notes = content["summary"]["notes"][:_MAX_MARKDOWN_NOTES]
    blocks += [escape_markdown(note) + "\n" for note in notes]
    return "\n".join(blocks)


def _format_score_cell(value: float | None, interval: Sequence[float] | None) -> str:
    suffix = f" ({interval[0]:.1f}–{interval[1]:.1f})" if interval else ""
    return _format_metric(value) + suffix


def _format_metric(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"

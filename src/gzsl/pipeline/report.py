"""The stage `report`: the HTML report and its Markdown summary."""

from pathlib import Path
from typing import Any

import numpy as np

from gzsl.config.params import format_params
from gzsl.datasets.backbone_files import RECORD_FILE
from gzsl.datasets.schema import SUMMARY_FILE, TABLE, TEST, Images
from gzsl.datasets.shards import filter_shard_directories, is_tuned, read_features
from gzsl.evaluation.cross_validation import CrossValidation
from gzsl.hybrid.synthesis import read_synthetic
from gzsl.incremental.edit_impact import find_similar_classes
from gzsl.io.files import read_json, write_text
from gzsl.io.parquet import read_parquet
from gzsl.model.model import Model
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import read_skip_reason
from gzsl.report import advice, html, quality, score_table, sections
from gzsl.report.charts import Chart
from gzsl.report.class_outcomes import compute_class_outcomes
from gzsl.report.label_errors import find_label_errors


def write_report(context: StageContext) -> None:
    """Render the results of all earlier stages as results/report.html and results/report.md."""
    params = context.params
    images = context.read_images(paths.IMAGES)
    model = Model.load(context.resolve(paths.EVALUATED))
    metrics = read_json(context.resolve(paths.METRICS))
    details = read_json(context.resolve(paths.DETAILS))
    calibration = read_json(context.resolve(paths.CALIBRATION))
    predictions, _ = read_parquet(context.resolve(paths.PREDICTIONS))
    cross_validation = CrossValidation.read(context.resolve(paths.CROSS_VALIDATION))
    tuning_record = _read_tuning_record(context)

    non_test_images = images.select_rows(images.split != TEST)
    features = _read_non_test_features(context, images)
    class_outcomes = compute_class_outcomes(model, non_test_images, features, predictions)
    label_errors = find_label_errors(non_test_images, list(features.values()))
    similar_classes = find_similar_classes(model, ~model.classes.get_presence_mask(images.label))
    sources = list(model.classes.get_descriptor_blocks())

    content = {
        "advice": {
            "How good it is": quality.describe_quality(metrics, details, TABLE in sources)
            + advice.compare_with_baseline(metrics, details, calibration),
            "What helps": advice.describe_sources(cross_validation.gains, sources, metrics, details)
            + advice.describe_tuning(tuning_record)
            + advice.describe_unlabelled_gain(metrics, details),
            "What fails": advice.describe_failures(class_outcomes)
            + advice.describe_absorbed_classes(class_outcomes),
            "What to do next": advice.describe_next_steps(class_outcomes, similar_classes)
            + advice.describe_label_errors(label_errors),
        },
        "dataset": (params.data.features or params.data.path).name,
        "summary": html.add_language_note(_read_dataset_summary(context), model),
        "scores": score_table.build_score_table(metrics, details),
        "error": metrics["ece"],
        "best": details["H_at_best_offset"],
        "overview": [
            html.build_seen_unseen_chart(context.resolve(paths.SEEN_UNSEEN_CURVE), metrics),
            sections.build_reliability_section(predictions),
            _build_feature_section(context, model, images),
        ],
        "tuning": html.build_tuning_rows(tuning_record),
        **sections.build_image_sections(images, class_outcomes, label_errors),
        "training": html.build_training_charts(_get_curve_paths(context)),
        "chosen": calibration["baseline"]["chosen"] | calibration["chosen"],
        "provenance": html.collect_provenance(
            [context.resolve(paths.IMAGES), context.resolve(paths.CLASSES)],
            [context.resolve(Path("src")), context.resolve(Path("stages"))],
        ),
        "params": format_params(params),
    }
    write_text(context.resolve(paths.REPORT), html.render_html(content))
    write_text(context.resolve(paths.SHORT_REPORT), html.render_markdown(content))


def _read_tuning_record(context: StageContext) -> dict[str, Any]:
    """Return the validation record of backbone tuning, which has no scores if it was skipped."""
    checkpoint_directory = context.resolve(paths.HIGHRES)
    if read_skip_reason(checkpoint_directory) is not None:
        return {"H": {}}
    return read_json(checkpoint_directory / RECORD_FILE)


def _read_dataset_summary(context: StageContext) -> dict[str, Any]:
    """Return the summary of the split, with the notes on the unlabelled images appended."""
    summary = read_json(context.resolve(paths.SPLIT_SUMMARY))
    pool_directory = context.resolve(paths.POOL)
    if read_skip_reason(pool_directory) is None:
        summary["notes"] += read_json(pool_directory / SUMMARY_FILE)["notes"]
    return summary


def _read_non_test_features(context: StageContext, images: Images) -> dict[str, np.ndarray]:
    """Return the features `(non-test images, dim)` of each encoder.

    The pretrained features are added to tuned ones: a tuned backbone may have memorized wrong
    labels, and a pretrained one alone may not separate the classes.
    """
    directories = context.resolve_all(paths.FEATURES_OF)
    if is_tuned(context.resolve(paths.TUNED_FEATURES)):
        directories["pretrained"] = context.resolve(paths.PRETRAINED_FEATURES)
    return {
        name: read_features(directory, images, images.split != TEST)
        for name, directory in filter_shard_directories(directories).items()
    }


def _build_feature_section(context: StageContext, model: Model, images: Images) -> Chart | None:
    """Return the chart of the real and synthetic features of the model's first encoder."""
    encoder_name = next(iter(model.experts))
    synthetic = read_synthetic(context.resolve(paths.SYNTHETIC_OF[encoder_name]), model.classes)
    feature_directory = context.resolve(paths.FEATURES_OF[encoder_name])
    return sections.build_feature_section(model, images, encoder_name, feature_directory, synthetic)


def _get_curve_paths(context: StageContext) -> dict[str, Path]:
    return {
        "Low resolution": context.resolve(paths.LOWRES_CURVE),
        "High resolution": context.resolve(paths.HIGHRES_CURVE),
        "Hybrid": context.resolve(paths.HYBRID_CURVE),
    }

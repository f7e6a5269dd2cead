"""The report of a pipeline run, as text and in a browser."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from support import UNSEEN, get_tiny_overrides, read_metrics, run_stages

from gzsl.model.evaluation import format_metrics

BROWSER_PATH = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


requires_browser = pytest.mark.skipif(
    BROWSER_PATH is None, reason="needs Chromium or Chrome on the PATH"
)


@contextmanager
def open_report(project):
    """Yield the report in an offline browser with a phone-sized viewport.

    On exit, assert that there was no dialog, script error, external request or horizontal overflow.
    """
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER_PATH)
        page = browser.new_page(viewport={"width": 375, "height": 700}, offline=True)
        unexpected_events = []
        for event_name in ("dialog", "pageerror"):
            page.on(event_name, lambda event: unexpected_events.append(event))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("file:", "data:")) or unexpected_events.append(request.url)
            ),
        )
        page.goto((project / "results/report.html").as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.wait_for_function("[...document.images].every(image => image.naturalWidth)")
        assert not unexpected_events


def get_column_texts(page, column_number):
    return page.locator(f"#classes tr:not(.errors) td:nth-child({column_number})").all_inner_texts()


@requires_browser
def test_page_shows_metrics_and_sorts_and_filters_classes(trained):
    with open_report(trained) as page:
        for selector in ("#advice", "#scores"):
            assert f"{read_metrics(trained)['H']:.1f}" in page.inner_text(selector)
        assert set(UNSEEN) <= set(get_column_texts(page, 1))
        assert set(UNSEEN) <= set(page.locator(".legend bdi").all_inner_texts())
        assert page.locator("svg[aria-label^=Reliability] circle").count()
        page.click("#classes button:text('Training images')")
        assert get_column_texts(page, 5) == sorted(get_column_texts(page, 5), key=int)
        page.click("#classes button:text('Training images')")
        assert get_column_texts(page, 5) == sorted(get_column_texts(page, 5), key=int, reverse=True)
        page.fill("#search", "SCRIPT")
        assert get_column_texts(page, 1) == ["<script>alert(1)"]


@requires_browser
def test_injected_label_errors_are_shown_with_thumbnails(trained, tmp_path, shapes, weights):
    table = pd.read_parquet(trained / "data/split/images.parquet").set_index("label")
    swapped_paths = {"train": [], "test": []}
    for split, paths in swapped_paths.items():
        rows = table[(table.split == "test") == (split == "test")]
        paths += [rows.path[[name]].iloc[0] for name in ("red on black", "grey on white")]
        first, second = ((shapes / path).read_bytes() for path in paths)
        for path, content in zip(paths, (second, first), strict=True):
            (shapes / path).write_bytes(content)
    run_stages(tmp_path, get_tiny_overrides(weights) | {"data.path": "shapes"})
    with open_report(tmp_path) as page:
        reported_paths = page.locator("#suspects img").evaluate_all(
            "all => all.map(image => image.alt)"
        )
        assert set(reported_paths) == set(swapped_paths["train"])
        assert "2 training images are probably mislabelled" in page.inner_text("#advice")
        page.click("#classes td button:text-is('red on black')")
        assert "3 of 4 test images are right. Most often taken for" in page.inner_text(".errors")
        assert page.get_attribute(".errors img", "alt") == swapped_paths["test"][0]


@requires_browser
@pytest.mark.slow
def test_ten_thousand_classes_make_a_small_page(tmp_path, weights):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(10_000), 5)
    descriptors = rng.normal(size=(10_000, 8))
    names = [f"class {index}" for index in range(10_000)]
    features = descriptors[labels] + 0.3 * rng.normal(size=(len(labels), 8))
    table = pd.DataFrame(descriptors, pd.Index(names, name="class")).add_prefix("a")
    table.to_csv(tmp_path / "classes.csv")
    rows = {"label": np.array(names)[labels], "features": list(features)}
    pd.DataFrame(rows).to_parquet(tmp_path / "features.parquet")
    changes = {"data.features": "features.parquet", "data.classes": "classes.csv"}
    run_stages(tmp_path, get_tiny_overrides(weights) | changes)
    assert (tmp_path / "results/report.html").stat().st_size < 1e6
    with open_report(tmp_path) as page:
        assert len(get_column_texts(page, 1)) == 200
        page.fill("#search", "class 9999")
        assert get_column_texts(page, 1) == ["class 9999"]


def test_every_column_is_listed(trained):
    table = (trained / "results/report.html").read_text("utf-8").partition('id="columns"')[2]
    assert all(f"<bdi>{name}</bdi>" in table for name in ("class", "unseen", "colour", "ground"))
    assert "4 categories" in table


def test_accuracies_are_those_of_the_saved_predictions(trained):
    frame = pd.read_parquet(trained / "results/predictions.parquet")
    scores = read_metrics(trained)
    for name, scorer in (
        ("accuracy", accuracy_score),
        ("balanced_accuracy", balanced_accuracy_score),
    ):
        assert scores[name] == pytest.approx(100 * scorer(frame.label, frame.predicted), abs=0.005)
        assert scores["zero_shot"][name] is scores["zero_shot_own_prompt"][name] is None
        for value in (scores[name], scores["baseline"][name]):
            assert f"{name} {value}" in format_metrics(scores)
    for name in ("report.html", "report.md"):
        text = (trained / "results" / name).read_text("utf-8")
        first_sentence = text.partition("How good it is.")[2].split(". ")[0]
        assert f"accuracy is {scores['accuracy']:.1f}%" in first_sentence


@pytest.mark.parametrize("test_fraction", [0.2, 0])
def test_report_states_that_there_is_no_estimate(tmp_path, shapes, weights, test_fraction):
    for name in UNSEEN:
        shutil.rmtree(shapes / "images" / name)
    changes = {"data.path": "shapes", "data.test_fraction": test_fraction}
    changes |= {"train_lowres.epochs": 0, "finetune_highres.epochs": 0}
    results = run_stages(tmp_path, get_tiny_overrides(weights) | changes) / "results"
    requirements = {"seen_classes": 5, "images_per_class": 10, "additional_labels": 42}
    patches = {
        "metrics.json": {"validation": dict.fromkeys(read_metrics(tmp_path)["validation"])},
        "details.json": {"estimate_requirements": requirements},
    }
    for name, patch in patches.items():
        (results / name).write_text(json.dumps(json.loads((results / name).read_text()) | patch))
    run_stages(tmp_path, {}, ["report"])
    for name in ("report.html", "report.md"):
        text = (results / name).read_text("utf-8")
        assert "gives no estimate" in text and "42 more labels" in text
        assert "90% interval" not in text and "validation estimate" not in text
        assert ("This model, test" in text) == (test_fraction > 0)
    log = format_metrics(read_metrics(tmp_path))
    assert "validation estimate: none" in log and "None" not in log

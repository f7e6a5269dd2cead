"""Benchmarks, downloads and precomputed features, on small files in their publishers' formats."""

import hashlib
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import loadmat, savemat
from support import QUICK_OVERRIDES, load, make_toy_features, read_metrics, run_stages, write_csv

from gzsl import load as load_model
from gzsl.cli import main
from gzsl.datasets import benchmarks
from gzsl.datasets.downloads import Download
from gzsl.errors import GzslError

FEATURES, LABELS, IS_TRAIN, DESCRIPTORS = make_toy_features(classes=10, unseen=2, count=8)
CLASS_NAMES = [f"kind_{9 - label}" for label in range(10)]  # label order differs from name order
MIN_IMAGE_WIDTH = 8


def make_cell_array(values):
    return np.array(values, dtype=object).reshape(-1, 1)


def write_xlsa(directory, image_paths=None, with_class_names=True):
    directory.mkdir(parents=True)
    row_masks = {
        "trainval_loc": IS_TRAIN,
        "test_seen_loc": ~IS_TRAIN & (LABELS < 8),
        "test_unseen_loc": LABELS >= 8,
        # As in the published files, these two include test images.
        "train_loc": LABELS < 6,
        "val_loc": (LABELS == 6) | (LABELS == 7),
    }
    split_variables = {
        name: (np.flatnonzero(mask)[:, None] + 1).astype(np.uint16)
        for name, mask in row_masks.items()
    }
    split_variables["att"] = np.array(list(DESCRIPTORS.values())).T
    if with_class_names:
        split_variables["allclasses_names"] = make_cell_array(CLASS_NAMES)
    savemat(directory / "att_splits.mat", split_variables)
    feature_variables = {"features": FEATURES.T, "labels": LABELS[:, None] + 1}
    if image_paths:
        feature_variables["image_files"] = make_cell_array(image_paths)
    savemat(directory / "res101.mat", feature_variables)
    return directory


def write_image(path, row):
    """Write an image whose width encodes `row`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (MIN_IMAGE_WIDTH + row, 8)).save(path)


def assert_dataset_matches_source(dataset_directory, class_names):
    dataset = load(dataset_directory)
    rows = np.array([Image.open(file).width - MIN_IMAGE_WIDTH for file in dataset.images.files()])
    assert sorted(rows) == list(range(len(LABELS)))
    assert list(dataset.images.label) == [class_names[label] for label in LABELS[rows]]
    np.testing.assert_array_equal(dataset.images.split != "test", IS_TRAIN[rows])
    descriptors = dataset.classes.descriptor[dataset.classes.index(np.array(class_names))]
    np.testing.assert_allclose(descriptors, list(DESCRIPTORS.values()), rtol=1e-6)


def write_benchmark(root, xlsa_name, image_directory):
    paths = [
        f"{image_directory}/{CLASS_NAMES[label]}/{99 - row}.jpg" for row, label in enumerate(LABELS)
    ]
    for row, path in enumerate(paths):
        write_image(root / "image_archive" / path, row)
    write_xlsa(root / "xlsa17/data" / xlsa_name, [f"/home/x/{path}" for path in paths])


@pytest.fixture
def server(tmp_path):
    """Serve the files in `server.directory` at `server.url`."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http_server.server_port}/"
        yield SimpleNamespace(directory=directory, url=url)
        http_server.shutdown()


@pytest.fixture(autouse=True)
def redirect_downloads_to_local_server(monkeypatch, server):
    for name in benchmarks.DOWNLOADS:
        monkeypatch.setitem(benchmarks.DOWNLOADS, name, Download(server.url + "missing"))


@pytest.mark.parametrize(
    ("name", "image_directory"),
    [("cub", "CUB_200_2011/images"), ("awa2", "Animals/JPEGImages"), ("sun", "images")],
)
def test_benchmark_is_downloaded_verified_and_converted(tmp_path, server, name, image_directory):
    write_benchmark(tmp_path, name.upper(), image_directory)
    shutil.make_archive(server.directory / "xlsa17", "zip", tmp_path, "xlsa17")
    shutil.make_archive(server.directory / "images", "gztar", tmp_path / "image_archive")
    checksum = hashlib.md5((server.directory / "images.tar.gz").read_bytes()).hexdigest()
    benchmarks.DOWNLOADS["xlsa17"] = Download(server.url + "xlsa17.zip")
    benchmarks.DOWNLOADS[name] = Download(server.url + "images.tar.gz", "0" * 32)
    with pytest.raises(GzslError, match="MD5"):
        benchmarks.prepare_benchmark(name, tmp_path / "out", tmp_path / "cache")
    benchmarks.DOWNLOADS[name] = Download(server.url + "images.tar.gz", checksum)
    main(["benchmark", name, str(tmp_path / "out"), "--downloads", str(tmp_path / "cache")])
    assert_dataset_matches_source(tmp_path / "out", CLASS_NAMES)


def test_flowers_is_converted_from_unpacked_files(tmp_path):
    write_xlsa(tmp_path / "in/FLO", with_class_names=False)
    image_ids = np.random.default_rng(0).permutation(len(LABELS)) + 1
    for row, image_id in enumerate(image_ids):
        write_image(tmp_path / f"in/jpg/image_{image_id:05d}.jpg", row)
    savemat(tmp_path / "in/imagelabels.mat", {"labels": LABELS[np.argsort(image_ids)] + 1})
    id_lists = zip(("trnid", "valid", "tstid"), np.split(image_ids, [10, 20]), strict=True)
    savemat(tmp_path / "in/setid.mat", dict(id_lists))
    benchmarks.prepare_benchmark("flowers", tmp_path / "out", tmp_path / "in")
    assert_dataset_matches_source(tmp_path / "out", [f"{label + 1:03d}" for label in range(10)])


@pytest.mark.parametrize(
    ("member_name", "member_type", "link_target"),
    [
        ("../../../../escaped", tarfile.REGTYPE, ""),
        ("escaped", tarfile.SYMTYPE, "../../../../served/bad.tgz"),
        ("escaped", tarfile.LNKTYPE, "../../../../served/bad.tgz"),
        ("escaped", tarfile.FIFOTYPE, ""),
    ],
    ids=["outside path", "outside symlink", "outside hard link", "special file"],
)
def test_unsafe_tar_member_is_rejected(tmp_path, server, member_name, member_type, link_target):
    member = tarfile.TarInfo(member_name)
    member.type = member_type
    member.linkname = link_target
    with tarfile.open(server.directory / "bad.tgz", "w:gz") as archive:
        archive.addfile(member)
    with pytest.raises(GzslError, match="unsafe"):
        Download(server.url + "bad.tgz").fetch_path(tmp_path / "cache", "expected")
    assert not list(tmp_path.rglob("escaped"))


def test_zip_member_outside_the_output_directory_is_skipped(tmp_path, server):
    with zipfile.ZipFile(server.directory / "bad.zip", "w") as archive:
        archive.writestr("../../../../escaped", "")
        archive.writestr("expected", "content")
    path = Download(server.url + "bad.zip").fetch_path(tmp_path / "cache", "expected")
    assert path.read_text() == "content"
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(("archive_format", "suffix"), [("gztar", "tar.gz"), ("zip", "zip")])
def test_truncated_archive_leaves_no_unpacked_files(tmp_path, server, archive_format, suffix):
    (tmp_path / "content").mkdir()
    (tmp_path / "content/expected").write_bytes(np.random.default_rng(0).bytes(100_000))
    shutil.make_archive(server.directory / "data", archive_format, tmp_path / "content")
    archive = server.directory / f"data.{suffix}"
    archive.write_bytes(archive.read_bytes()[:50_000])
    with pytest.raises(GzslError, match="damaged"):
        Download(server.url + archive.name).fetch_path(tmp_path / "cache", "expected")
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [archive.name]


def test_pipeline_runs_on_mat_features_without_images_or_backbone(tmp_path):
    directory = write_xlsa(tmp_path / "APY")
    features_file = directory / "res101.mat"
    with pytest.raises(GzslError, match=r"set data\.classes"):
        load(tmp_path, features=features_file)
    dataset = load(tmp_path, features=features_file, classes=directory / "att_splits.mat")
    np.testing.assert_array_equal(dataset.images.split != "test", IS_TRAIN)
    overrides = QUICK_OVERRIDES | {"data.features": str(directory), "backbone.name": "none"}
    project = run_stages(tmp_path / "run", overrides)
    assert read_metrics(project)["zsl"] > 80
    with pytest.raises(GzslError, match="ready-made features"):
        load_model(project / "models/gzsl").predict("a.png")


def test_parquet_features_are_read_and_validated(tmp_path):
    class_rows = [[label, *descriptor] for label, descriptor in DESCRIPTORS.items()]
    write_csv(tmp_path / "classes.csv", [["class", *"abcde"], *class_rows])
    frame = pd.DataFrame(
        {"Label": LABELS, "features": list(FEATURES), "split": np.where(IS_TRAIN, "Train", "test")}
    )
    path = tmp_path / "features.parquet"
    frame.to_parquet(path)
    dataset = load(tmp_path, features=path)
    np.testing.assert_array_equal(dataset.features, FEATURES)
    assert list(dataset.classes.name[dataset.classes.unseen]) == ["8", "9"]
    frame.assign(features=[FEATURES[0] * np.nan, *FEATURES[1:]]).to_parquet(path)
    with pytest.raises(GzslError, match="rows '1' are missing or not finite"):
        load(tmp_path, features=path)


def test_xlsa_export_round_trips(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained)
    main(["export", str(tmp_path / "out")])
    expected = pd.read_parquet("data/features/tuned")
    reloaded = load(tmp_path, features=tmp_path / "out")
    np.testing.assert_array_equal(reloaded.features, np.stack(expected.features))
    assert list(reloaded.images.label) == list(expected.label)
    assert list(reloaded.images.split == "test") == list(expected.split == "test")
    splits = loadmat(tmp_path / "out/att_splits.mat")
    assert {*splits["train_loc"].flat, *splits["val_loc"].flat} == {*splits["trainval_loc"].flat}
    np.testing.assert_allclose(np.linalg.norm(splits["att"], axis=0), 1)

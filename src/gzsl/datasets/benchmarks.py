"""Conversion of published benchmarks from their publishers' files to a dataset directory."""

import csv
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch
from tqdm import tqdm

from gzsl.datasets.class_table.descriptors import Recipe
from gzsl.datasets.downloads import Download, find_path
from gzsl.datasets.readers import xlsa
from gzsl.datasets.readers.layout import BENCHMARK_FILE
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.files import atomic_directory, require_empty_directory, write_json

_XIAN_URL = "https://datasets.d2.mpi-inf.mpg.de/xian/"
_OXFORD_URL = "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/"
DOWNLOADS = {
    "xlsa17": Download(_XIAN_URL + "xlsa17.zip"),
    "cub": Download(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
    ),
    "awa2": Download(
        "https://cvml.ista.ac.at/AwA2/AwA2-data.zip", "eaa27cf799d5cf55af372356d7281b5e"
    ),
    "sun": Download(
        "https://cs.brown.edu/~gmpatter/Attributes/SUNAttributeDB_Images.tar.gz",
        "5966725c7306df6e05cd3ada7f45a18b",
    ),
    "flowers": Download(_OXFORD_URL + "102flowers.tgz", "52808999861908f626f3c1f4e79d11fa"),
    "flowers labels": Download(_OXFORD_URL + "imagelabels.mat", "e0620be6f572b9609742df49c70aed4d"),
    "flowers order": Download(_OXFORD_URL + "setid.mat", "a5357ecc9cb78c4bef273ce3793fc85c"),
    "flowers split": Download(_XIAN_URL + "cvpr18xian.zip"),
}
_INVALID_DIRECTORY_NAME = re.compile(r"[/\\:]|^\.|^$")


@dataclass(frozen=True)
class _ArchiveLayout:
    """The locations of one benchmark's files in the downloaded archives."""

    xlsa_directory: str  # in xlsa17.zip
    image_directory: str  # in the image archive
    attribute_names_file: str | None = None


_ARCHIVE_LAYOUTS = {
    "cub": _ArchiveLayout("CUB", "images", "attributes.txt"),
    "awa2": _ArchiveLayout("AWA2", "JPEGImages", "predicates.txt"),
    "sun": _ArchiveLayout("SUN", "images"),
}


@dataclass(frozen=True)
class _Benchmark:
    """A benchmark's images and labels, in the row order that `splits` refers to."""

    splits: xlsa.Splits
    image_files: list[Path]
    labels: np.ndarray  # zero-based indices into `splits.class_names`
    attribute_names: list[str] | None = None


def prepare_benchmark(
    name: str, output_directory: Path, download_directory: Path | None = None
) -> None:
    """Write a benchmark as a dataset directory, with the split and attributes of Xian et al.

    Args:
        name: 'cub', 'awa2', 'sun' or 'flowers'.
        output_directory: The dataset directory to create. It must be absent or empty.
        download_directory: Where the publishers' files are searched for, and downloaded to if
            missing. The default is the user's cache directory.

    Raises:
        GzslError: `output_directory` is not empty, a download fails, or the files are inconsistent.
    """
    require_empty_directory(output_directory)
    download_directory = download_directory or Path(pooch.os_cache("gzsl"))
    if name == "flowers":
        benchmark = _read_flowers(download_directory)
    else:
        benchmark = _read_xlsa_benchmark(name, download_directory)
    class_names = benchmark.splits.class_names
    split, classes = benchmark.splits.assign_rows(benchmark.labels, benchmark.attribute_names)
    if invalid_names := list(filter(_INVALID_DIRECTORY_NAME.search, class_names)):
        raise GzslError(
            f"{benchmark.splits.path}: the class names {format_truncated_list(invalid_names)} are "
            "not valid directory names. Replace the file with the published one"
        )

    rows = np.flatnonzero(split != "")
    source_files = [benchmark.image_files[row] for row in rows]
    if missing_files := [file for file in source_files if not file.is_file()]:
        raise GzslError(
            f"images are missing: {format_truncated_list(missing_files, 3)}. Delete their "
            "directory and retry"
        )
    relative_paths = [
        f"images/{class_names[label]}/{file.name}"
        for label, file in zip(benchmark.labels[rows], source_files, strict=True)
    ]
    with atomic_directory(output_directory, overwrite=False) as temp_directory:
        progress = tqdm(source_files, "copying", unit="image", delay=2)
        for source_file, relative_path in zip(progress, relative_paths, strict=True):
            destination = temp_directory / relative_path
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_file, destination)
        write_json(temp_directory / BENCHMARK_FILE, {"name": name, "protocol": "xlsa17"})
        split_rows = zip(relative_paths, split[rows], strict=True)
        _write_csv(temp_directory / "split.csv", ["path", "split"], split_rows)
        class_header = ["class", "unseen", *Recipe(**classes.recipe).attributes]
        class_rows = zip(classes.name, classes.unseen, *classes.descriptor.T, strict=True)
        _write_csv(temp_directory / "classes.csv", class_header, class_rows)


def _read_xlsa_benchmark(name: str, download_directory: Path) -> _Benchmark:
    """Read CUB, AWA2 or SUN. Rows are matched to images by the file names in res101.mat."""
    layout = _ARCHIVE_LAYOUTS[name]
    features_file = DOWNLOADS["xlsa17"].fetch_path(
        download_directory, f"{layout.xlsa_directory}/{xlsa.FEATURES_FILE}"
    )
    variables = xlsa.read_mat(features_file, ("image_files", "labels"))
    # The file lists absolute paths on its authors' machine.
    relative_paths = [
        path.rpartition(f"{layout.image_directory}/")[2].lstrip("/")
        for path in xlsa.convert_to_strings(variables["image_files"])
    ]
    if escaping_paths := [path for path in relative_paths if ".." in path.split("/")]:
        raise GzslError(
            f"{features_file} lists files outside the image directory: "
            f"{format_truncated_list(escaping_paths, 3)}. Replace it with the published file"
        )
    first_image = DOWNLOADS[name].fetch_path(
        download_directory, f"{layout.image_directory}/{relative_paths[0]}"
    )
    image_directory = first_image.parents[relative_paths[0].count("/")]
    splits = xlsa.Splits.read(features_file.with_name(xlsa.SPLITS_FILE))
    return _Benchmark(
        splits=splits,
        image_files=[image_directory / path for path in relative_paths],
        labels=xlsa.convert_to_indices(variables["labels"]),
        attribute_names=_read_attribute_names(
            download_directory, layout, splits.descriptors.shape[1]
        ),
    )


def _read_attribute_names(
    download_directory: Path, layout: _ArchiveLayout, attribute_count: int
) -> list[str] | None:
    """Return the attribute names, or None unless a file lists exactly `attribute_count`."""
    if layout.attribute_names_file is None:
        return None
    path = find_path(download_directory, layout.attribute_names_file)
    if path is None:
        return None
    lines = path.read_text(encoding="utf-8").splitlines()
    names = [line.split()[-1] for line in lines if line.strip()]
    return names if len(names) == attribute_count else None


def _read_flowers(download_directory: Path) -> _Benchmark:
    """Read Oxford Flowers.

    The rows of the split file follow the concatenation of the three lists in setid.mat. Only in
    that order are classes 1 to 20 the unseen ones.
    """
    split_file = DOWNLOADS["flowers split"].fetch_path(
        download_directory, f"FLO/{xlsa.SPLITS_FILE}"
    )
    splits = xlsa.Splits.read(split_file)
    id_list_names = ("trnid", "valid", "tstid")
    id_file = DOWNLOADS["flowers order"].fetch_path(download_directory, "setid.mat")
    id_lists = xlsa.read_mat(id_file, id_list_names)
    image_ids = np.concatenate([id_lists[name].ravel() for name in id_list_names]).astype(np.int64)
    label_file = DOWNLOADS["flowers labels"].fetch_path(download_directory, "imagelabels.mat")
    labels = xlsa.convert_to_indices(xlsa.read_mat(label_file, ("labels",))["labels"])
    first_image = DOWNLOADS["flowers"].fetch_path(download_directory, "jpg/image_00001.jpg")
    image_files = [first_image.with_name(f"image_{image_id:05d}.jpg") for image_id in image_ids]
    return _Benchmark(splits, image_files, labels[image_ids - 1])


def _write_csv(path: Path, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])

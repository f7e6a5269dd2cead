"""Loading of any data source as a validated and split image table and class table."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gzsl.config.data import DataSettings
from gzsl.datasets.class_table.name_lookup import partition_names
from gzsl.datasets.class_table.reader import ClassTable, find_class_table, read_classes
from gzsl.datasets.deduplication import GroupDuplicates, describe_duplicates
from gzsl.datasets.readers import precomputed_features
from gzsl.datasets.readers.file_list import list_dataset
from gzsl.datasets.readers.image_directory import read_images
from gzsl.datasets.readers.image_tables import find_root_tables
from gzsl.datasets.readers.layout import BENCHMARK_FILE
from gzsl.datasets.schema import (
    CLASS_TEXT_FILE,
    CLASSES_FILE,
    FEATURES_DIRECTORY,
    IMAGES_FILE,
    RELEASE_FILE,
    SUMMARY_FILE,
    TEST,
    TRAIN,
    VALIDATION,
    Classes,
    ClassText,
    Images,
)
from gzsl.datasets.shards import get_shard_slices, write_shard
from gzsl.datasets.splits import MIN_SEEN, MIN_SEEN_BY_NAME, make_release_split, make_split
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.files import write_json


@dataclass(frozen=True)
class Dataset:
    """A loaded dataset with its splits: the content of a split directory."""

    images: Images  # with the split of the evaluated model
    released: Images  # with the split of the released model
    classes: Classes
    features: np.ndarray | None  # (images, width), if they are precomputed
    drawn: bool  # whether the unseen classes were sampled at random
    class_texts: list[ClassText] | None  # one per class, if a language model is used
    source_notes: list[str]  # from the readers, for the summary
    columns: Sequence[dict[str, Any]]  # how each column of the class table was interpreted

    def write(self, directory: Path) -> None:
        """Write the tables, the summary, and any class texts and features into `directory`."""
        self.images.write(directory / IMAGES_FILE)
        self.released.write(directory / RELEASE_FILE)
        self.classes.write(directory / CLASSES_FILE)
        write_json(directory / SUMMARY_FILE, self.build_summary())
        if self.class_texts is not None:
            write_json(directory / CLASS_TEXT_FILE, [asdict(text) for text in self.class_texts])
        if self.features is not None:
            for rows in get_shard_slices(len(self.features)):
                write_shard(
                    directory / FEATURES_DIRECTORY, self.images, rows, self.features[rows], {}
                )

    def build_summary(self) -> dict[str, Any]:
        """Return the counts, the column interpretations, and notes that qualify the results."""
        is_unseen = self.classes.unseen[self.classes.index(self.images.label)]
        is_seen_test = (self.images.split == TEST) & ~is_unseen
        masks = {
            "seen classes": ~self.classes.unseen,
            "of them withheld for validation": self.classes.withheld,
            "unseen classes": self.classes.unseen,
            "training images": self.images.split == TRAIN,
            "validation images": self.images.split == VALIDATION,
            "seen test images": is_seen_test,
            "unseen test images": is_unseen,
        }
        counts = {name: int(mask.sum()) for name, mask in masks.items()}
        counts["descriptor width"] = self.classes.descriptor.shape[1]
        if self.class_texts is not None:
            counts["classes with sentences"] = sum(
                bool(text.sentences) for text in self.class_texts
            )
        notes = [
            *self.source_notes,
            *self._describe_test_set(bool(is_seen_test.any()), bool(is_unseen.any())),
            *self._describe_identical_descriptors(),
        ]
        return {"counts": counts, "columns": _group_columns(self.columns), "notes": notes}

    def describe(self) -> str:
        """Return the summary as text for the terminal."""
        summary = self.build_summary()
        lines = [f"{count:>9,} {name}" for name, count in summary["counts"].items()]
        for group in summary["columns"]:
            column_names = ", ".join(map(repr, group["names"]))
            blanks = f" (blanks filled: {group['blanks']})" if group["blanks"] else ""
            lines.append(f"Column {column_names}: {group['reading']}{blanks}")
        if self.class_texts is not None:
            class_names = format_truncated_list(text.name for text in self.class_texts)
            lines.append(f"A language model reads the names: {class_names}.")
        return "\n".join(lines + summary["notes"])

    def _describe_test_set(self, has_seen_images: bool, has_unseen_images: bool) -> list[str]:
        notes = []
        if self.drawn:
            unseen_names = format_truncated_list(self.classes.name[self.classes.unseen])
            notes.append(
                f"Every class has images, so this run is an evaluation: {unseen_names} were drawn "
                "by data.seed to be unseen, and their images test it. The model to use then learns "
                "from them too."
            )
        if self.classes.unseen.any() and not (has_seen_images and has_unseen_images):
            missing_kind = "seen" if has_unseen_images else "unseen"
            notes.append(
                f"There are no {missing_kind} test images, so test figures that need them are null."
            )
        return notes

    def _describe_identical_descriptors(self) -> list[str]:
        names_by_descriptor: dict[tuple[bytes, str], list[str]] = {}
        for row, name in enumerate(self.classes.name):
            attributes = (self.classes.descriptor[row] + 0).tobytes()  # adding 0 turns -0.0 to 0.0
            text = repr(self.class_texts[row]).casefold() if self.class_texts else ""
            names_by_descriptor.setdefault((attributes, text), []).append(name)
        return [
            f"{format_truncated_list(names, 50)} have identical descriptors: only images can tell "
            "them apart."
            for names in names_by_descriptor.values()
            if len(names) > 1
        ]


def load_dataset(
    settings: DataSettings,
    language_model: str = "none",
    used_images: Images | None = None,
    empty_class_names: Iterable[str] = (),
) -> Dataset:
    """Read, validate and split the images or precomputed features that `settings` names.

    Args:
        settings: The data section of the parameters.
        language_model: The value of language.model.
        used_images: The images that the backbone in backbone.keep was fine-tuned with.
        empty_class_names: The names of empty class directories. They count as classes even in a
            copy of the dataset that lacks these directories.

    Raises:
        GzslError: The data is missing, unreadable or inconsistent, or too small to split.
    """
    features = None
    group_duplicates = None
    if settings.features is not None:
        if language_model not in ("auto", "none"):
            raise GzslError(
                f"language.model is {language_model!r}, but a language model needs images: with "
                "data.features, set it to auto"
            )
        original_images, table, features = precomputed_features.read_precomputed_features(
            settings.features, settings
        )
    elif settings.path.is_dir():
        if language_model == "auto" and (settings.path / BENCHMARK_FILE).is_file():
            language_model = "none"  # the published protocol forbids a language model
        original_images, table, group_duplicates = _read_dataset_directory(
            settings, language_model, empty_class_names
        )
    else:
        raise GzslError(f"{settings.path} is not a directory: set data.path to a dataset directory")

    class_texts = table.class_texts
    min_seen = MIN_SEEN if class_texts is None else MIN_SEEN_BY_NAME
    images, classes, unseen_sampled = make_split(
        original_images,
        table.classes,
        table.marked,
        settings,
        used_images,
        min_seen,
        group_duplicates,
    )
    seen_descriptors = classes.descriptor[~classes.unseen]
    if class_texts is None and (seen_descriptors == seen_descriptors[0]).all():
        raise GzslError(
            "all seen classes have the same descriptor, so nothing can be learned from it: add "
            "attributes that differ between them to the class table"
        )
    return Dataset(
        images=images,
        released=make_release_split(original_images, images, classes, unseen_sampled),
        classes=classes,
        features=features,
        drawn=unseen_sampled,
        class_texts=class_texts,
        source_notes=[*table.notes, *describe_duplicates(images, group_duplicates)],
        columns=table.columns,
    )


def _read_dataset_directory(
    settings: DataSettings, language_model: str, empty_class_names: Iterable[str]
) -> tuple[Images, ClassTable, GroupDuplicates]:
    """Return the image table, the class table with all readers' notes, and the duplicate finder."""
    root = settings.path
    file_list = list_dataset(root)
    table_path = settings.classes or find_class_table(root, file_list.table_paths)
    has_training_images = file_list.get_training_flags()
    pool = settings.unlabelled
    if pool and pool.resolve().is_relative_to(root.resolve()) and pool.name in has_training_images:
        raise GzslError(f"{pool} would be read as a class: move data.unlabelled out of {root}")
    _, absent_names = partition_names(empty_class_names, has_training_images)
    has_training_images |= dict.fromkeys(absent_names, False)
    table = read_classes(
        table_path, settings, has_training_images, language_model, file_list.optional_classes
    )

    notes = list(file_list.notes)
    if ignored_names := set(partition_names(file_list.optional_classes, table.classes.name)[1]):
        file_list.filter_rows([label not in ignored_names for label in file_list.labels])
        notes.append(
            f"The folders {format_truncated_list(sorted(ignored_names))} are hidden or hold no "
            "images, and are no classes unless the class table lists them."
        )
    if table_path is None:
        unread_names = [
            path.name for path in find_root_tables(root) if path not in file_list.table_paths
        ]
        if unread_names:
            notes.append(
                f"{format_truncated_list(unread_names)} was not read: a class table is named "
                "classes.csv."
            )
    images, group_duplicates = read_images(root, file_list, table.classes)
    return images, table._replace(notes=(*notes, *table.notes)), group_duplicates


def _group_columns(columns: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Group columns by interpretation and blank count, because a table may have thousands."""
    groups: dict[tuple[str, int], list[str]] = {}
    for column in columns:
        groups.setdefault((column["reading"], column["blanks"]), []).append(column["column"])
    return [
        {"names": names, "reading": interpretation, "blanks": blank_count}
        for (interpretation, blank_count), names in groups.items()
    ]

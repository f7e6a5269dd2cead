"""The image table and the class table that every reader produces, and their Parquet files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gzsl.io.files import hash_json
from gzsl.io.parquet import read_parquet, write_parquet

# Values of `Images.split`.
TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

# Entries of a split directory.
IMAGES_FILE = "images.parquet"
CLASSES_FILE = "classes.parquet"
RELEASE_FILE = "release.parquet"  # the image table with only the user's own test images as TEST
CLASS_TEXT_FILE = "wording.json"  # a `ClassText` per class; present only with a language model
SUMMARY_FILE = "summary.json"
FEATURES_DIRECTORY = "features"  # shard directory; present only with precomputed features
DESCRIBED_FILE = "described.parquet"  # beside the split: the class table with text embeddings

# Descriptor sources.
TABLE = "table"  # the attributes in the class table
NAME = "name"  # text embedding of the class name
SENTENCES = "sentences"  # text embedding of the class's sentences
ZERO_SHOT = "zero_shot"  # text embedding for plain zero-shot scores; no part of a descriptor

_POOL_IMAGES_PER_CLASS = 100
_MIN_POOL_LIMIT = 20_000
_MAX_POOL_LIMIT = 200_000
_FINGERPRINT_LENGTH = 8


@dataclass(frozen=True)
class Images:
    """The image table: one row per image, and one array `(n,)` per column."""

    path: np.ndarray  # relative to `root`, with forward slashes
    label: np.ndarray  # class name
    split: np.ndarray  # TRAIN, VALIDATION or TEST; '' while unassigned
    sha256: np.ndarray  # of the file's content, so that editing an image changes the table
    side: np.ndarray  # shorter side in pixels
    root: str | None  # None for precomputed features, which have no image files

    def files(self, rows: np.ndarray | slice = slice(None)) -> list[Path]:
        """Return the file paths of `rows`: a mask, an index array or a slice."""
        return [Path(self.root or "", path) for path in self.path[rows]]

    def select_rows(self, rows: np.ndarray) -> Images:
        """Return the table of `rows`: a mask or an index array."""
        columns = {name: column[rows] for name, column in self._get_columns().items()}
        return Images(**columns, root=self.root)

    def _get_columns(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if name != "root"}

    def write(self, path: Path) -> None:
        """Write the table as Parquet, with `root` in the file's metadata."""
        write_parquet(path, self._get_columns(), {"root": self.root})

    @classmethod
    def read(cls, path: Path) -> Images:
        """Read a file that `write` wrote."""
        columns, metadata = read_parquet(path)
        return cls(**columns, root=metadata["root"])


@dataclass(frozen=True)
class ClassText:
    """The text of one class that a language model embeds."""

    name: str
    sentences: list[str]


@dataclass(frozen=True)
class Classes:
    """The class table: one row per class, sorted by name. Integer labels are its row indices."""

    name: np.ndarray
    unseen: np.ndarray  # mask
    withheld: np.ndarray  # mask of seen classes excluded from fine-tuning, to validate as unseen
    descriptor: np.ndarray  # attributes (classes, width); the width is 0 if there are none
    recipe: dict[str, Any]  # see gzsl.datasets.class_table.descriptors.Recipe
    text: dict[str, np.ndarray] = field(default_factory=dict)  # by source, (classes, text width)
    language: dict[str, Any] | None = None  # the model, prompts and words that produced `text`

    def get_descriptor_blocks(self) -> dict[str, np.ndarray]:
        """Return the blocks `(classes, width)` of the full descriptor, by source and in order."""
        table = {TABLE: self.descriptor} if self.descriptor.shape[1] else {}
        return table | {name: self.text[name] for name in (NAME, SENTENCES) if name in self.text}

    def stack_descriptors(self) -> np.ndarray:
        """Return the full descriptors `(classes, total width)`: all sources, concatenated."""
        return np.hstack(list(self.get_descriptor_blocks().values()))

    def index(self, names: np.ndarray) -> np.ndarray:
        """Return the row index of each class name. Raise `KeyError` for an unknown name."""
        index_by_name = {name: index for index, name in enumerate(self.name)}
        return np.fromiter((index_by_name[name] for name in names), np.int64, len(names))

    def get_presence_mask(self, names: np.ndarray) -> np.ndarray:
        """Return a mask `(classes,)` of the classes that occur in `names`."""
        return np.bincount(self.index(names), minlength=len(self.name)) > 0

    def select_rows(self, rows: np.ndarray) -> Classes:
        """Return the table of `rows`: a mask or an index array."""
        return Classes(
            name=self.name[rows],
            unseen=self.unseen[rows],
            withheld=self.withheld[rows],
            descriptor=self.descriptor[rows],
            recipe=self.recipe,
            text={source: embeddings[rows] for source, embeddings in self.text.items()},
            language=self.language,
        )

    def concatenate(self, other: Classes) -> Classes:
        """Return these rows followed by those of `other`, unsorted.

        The result has the text sources that both tables have, and the `language` of `other`.
        """
        text = {
            source: np.concatenate([embeddings, other.text[source]])
            for source, embeddings in self.text.items()
            if source in other.text
        }
        return Classes(
            name=np.concatenate([self.name, other.name]),
            unseen=np.concatenate([self.unseen, other.unseen]),
            withheld=np.concatenate([self.withheld, other.withheld]),
            descriptor=np.concatenate([self.descriptor, other.descriptor]),
            recipe=self.recipe,
            text=text,
            language=other.language,
        )

    def write(self, path: Path) -> None:
        """Write the table as Parquet, with `recipe` and `language` in the file's metadata."""
        columns = {"class": self.name, "unseen": self.unseen, "withheld": self.withheld}
        if self.descriptor.shape[1]:
            columns["descriptor"] = self.descriptor
        write_parquet(path, columns | self.text, {"recipe": self.recipe, "language": self.language})

    @classmethod
    def read(cls, path: Path) -> Classes:
        """Read a file that `write` wrote."""
        columns, metadata = read_parquet(path)
        name = columns.pop("class")
        unseen = columns.pop("unseen")
        withheld = columns.pop("withheld")
        descriptor = columns.pop("descriptor", np.empty((len(name), 0), np.float32))
        return cls(
            name=name,
            unseen=unseen,
            withheld=withheld,
            descriptor=descriptor,
            recipe=metadata["recipe"],
            text=columns,
            language=metadata.get("language"),
        )


def compute_fingerprints(images: Images, classes: Classes) -> dict[str, str]:
    """Return short hashes that identify a dataset and its split, independently of file paths.

    'data' covers the images' content and labels and the class names. 'split' also covers each
    image's split.
    """
    labelled_digests = list(zip(images.sha256, images.label, strict=True))
    class_names = classes.name.tolist()
    data_hash = hash_json(sorted(labelled_digests), class_names)
    split_hash = hash_json(labelled_digests, images.split.tolist(), class_names)
    return {"data": data_hash[:_FINGERPRINT_LENGTH], "split": split_hash[:_FINGERPRINT_LENGTH]}


def sample_pool_indices(image_count: int, class_count: int) -> np.ndarray:
    """Return the indices of the unlabelled images to learn from, shuffled with a fixed seed.

    About 100 images per class suffice, so the limit is `clip(100 * class_count, 20000, 200000)`.
    """
    limit = np.clip(_POOL_IMAGES_PER_CLASS * class_count, _MIN_POOL_LIMIT, _MAX_POOL_LIMIT)
    return np.random.default_rng(0).permutation(image_count)[:limit]

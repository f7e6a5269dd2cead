"""The files that a fine-tuning stage writes beside the backbone's weights."""

from pathlib import Path

from gzsl.datasets.schema import TEST, TRAIN, Images
from gzsl.errors import GzslError, format_truncated_list

BACKBONE = "backbone"  # name of the fine-tuned encoder, in a stage's output and in a model
LANGUAGE = "language"  # name of the language model's image encoder
RECORD_FILE = "record.json"  # validation results of the weights
USED_IMAGES_FILE = "used.parquet"  # image table of the images that trained or validated the weights


def get_encoder_file_names(name: str) -> list[str]:
    """Return the names of the specification file and the weights file of encoder `name`."""
    return [f"{name}.json", f"{name}.safetensors"]


def read_used_images(backbone_directory: Path) -> Images:
    """Return the images that trained or validated the backbone in `backbone_directory`.

    Raise `GzslError` if the directory has no such table.
    """
    path = backbone_directory / USED_IMAGES_FILE
    if not path.is_file():
        raise GzslError(
            f"{backbone_directory} has no {USED_IMAGES_FILE}: backbone.keep must be a copy of "
            "models/highres, fine-tuned on images by this version of gzsl"
        )
    return Images.read(path)


def require_no_leakage(backbone_directory: Path, images: Images) -> None:
    """Check that a backbone fine-tuned on an earlier split is valid for the split in `images`.

    Raise `GzslError` if an image that trained or validated the backbone is now only a test image,
    or if an image that trained it is no longer a training image. Images are compared by SHA-256.
    """
    used_images = read_used_images(backbone_directory)
    previously_used = set(used_images.sha256)
    previously_trained = set(used_images.sha256[used_images.split == TRAIN])
    # A user's split may have identical files in several splits. The dataset summary reports those,
    # so content that is still trained on does not count as leakage here.
    non_test_digests = set(images.sha256[images.split != TEST])
    train_digests = set(images.sha256[images.split == TRAIN])
    leaked_digests = (previously_used - non_test_digests) | (previously_trained - train_digests)
    leaked_paths = [
        path
        for path, digest in zip(images.path, images.sha256, strict=True)
        if digest in leaked_digests
    ]
    if leaked_paths:
        raise GzslError(
            f"the backbone was fine-tuned with {format_truncated_list(leaked_paths, 3)}, which "
            "would now test or validate it. Fine-tune it again, or reuse it through backbone.keep "
            "and leave these images in the training split"
        )

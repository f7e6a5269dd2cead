"""The stage `split`: the validated image and class tables."""

from dataclasses import replace

from gzsl.config.language import resolve_model_name
from gzsl.datasets.backbone_files import read_used_images
from gzsl.datasets.loader import Dataset, load_dataset
from gzsl.datasets.schema import Images
from gzsl.io.files import atomic_directory, hash_json, read_json, write_json, write_text
from gzsl.io.language_files import LanguageFiles
from gzsl.log import logger
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext


def split_dataset(context: StageContext) -> None:
    """Validate the dataset and the language model, and assign every image to a split.

    Raises:
        GzslError: The dataset, the kept backbone or the language model is invalid.
    """
    dataset = _load_dataset(context)
    language_revision = None
    if dataset.class_texts is not None:
        from gzsl.encoders.language_check import check_language_model  # imports torch

        model_name = resolve_model_name(context.params.language.model)
        model_files = LanguageFiles.find(model_name, context.workspace)
        notes = check_language_model(
            model_files, dataset.classes.name.tolist(), dataset.class_texts
        )
        dataset = replace(dataset, source_notes=[*dataset.source_notes, *notes])
        language_revision = {"revision": model_files.revision}

    with atomic_directory(context.resolve(paths.SPLIT)) as temp_directory:
        dataset.write(temp_directory)
        write_text(temp_directory / paths.IMAGES_DIGEST.name, _hash_images(dataset.images) + "\n")
        write_json(temp_directory / paths.LANGUAGE_REVISION.name, language_revision)
    logger.info(dataset.describe())


def _load_dataset(context: StageContext) -> Dataset:
    """Load the dataset. Its `root` is data.path as given, so that the project can be moved."""
    params = context.params
    used_images = None
    if params.backbone.keep is not None:
        used_images = read_used_images(context.resolve(params.backbone.keep))
    empty_directories = read_json(context.resolve(paths.SURVEY))["empty_folders"]
    settings = context.resolve_settings(params.data)
    dataset = load_dataset(settings, params.language.model, used_images, empty_directories)
    if dataset.images.root is None:
        return dataset
    root = params.data.path.as_posix()
    return replace(
        dataset,
        images=replace(dataset.images, root=root),
        released=replace(dataset.released, root=root),
    )


def _hash_images(images: Images) -> str:
    """Return a digest of every column of `images`, independent of the dataset's location."""
    columns = {name: value.tolist() for name, value in vars(images).items() if name != "root"}
    return hash_json(columns, images.root is None)

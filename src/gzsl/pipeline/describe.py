"""The stage `describe`: the class table with text embeddings."""

import hashlib

from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.schema import TABLE, Classes, ClassText
from gzsl.datasets.sentences import Sentences, write_sentences
from gzsl.datasets.shards import read_samples
from gzsl.io.files import atomic_write, hash_json, read_json, write_text
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext
from gzsl.pipeline.base.skipping import read_skip_reason


def describe_classes(context: StageContext) -> None:
    """Embed the class names and sentences if a language model is used, and write the table."""
    classes = Classes.read(context.resolve(paths.CLASSES))
    sentences = Sentences()
    if read_skip_reason(context.resolve(paths.LANGUAGE_MODEL)) is None:
        classes, sentences = _embed_class_text(context, classes)
    with atomic_write(context.resolve(paths.DESCRIBED)) as temp_path:
        classes.write(temp_path)
    with atomic_write(context.resolve(paths.SENTENCE_VECTORS)) as temp_path:
        write_sentences(temp_path, sentences)
    write_text(context.resolve(paths.TUNING_CLASSES_DIGEST), _hash_tuning_classes(classes) + "\n")


def _embed_class_text(context: StageContext, classes: Classes) -> tuple[Classes, Sentences]:
    # These modules import torch, which a run without a language model does not need.
    from gzsl.encoders.cache import FeatureCache
    from gzsl.encoders.factory import load_encoder
    from gzsl.encoders.open_clip_encoder import OpenClipEncoder
    from gzsl.encoders.text.cache import build_cached_embedder
    from gzsl.encoders.text.class_embeddings import add_text_embeddings
    from gzsl.runtime.device import Runtime

    params = context.params
    runtime = Runtime.from_settings(params.runtime)
    encoder = load_encoder(context.resolve(paths.LANGUAGE_MODEL), LANGUAGE)
    encoder = encoder.to(runtime.device, runtime.dtype)
    assert isinstance(encoder, OpenClipEncoder)
    class_texts = [ClassText(**row) for row in read_json(context.resolve(paths.CLASS_TEXT))]
    images = context.read_images(paths.IMAGES)
    samples = read_samples(context.resolve(paths.LANGUAGE_FEATURES), images, classes)
    cache = FeatureCache.from_settings(params.runtime, context.workspace)
    embed_text = build_cached_embedder(encoder, runtime, cache)
    return add_text_embeddings(
        classes, class_texts, encoder.files, params.language.prompt, samples, embed_text
    )


def _hash_tuning_classes(classes: Classes) -> str:
    """Return a digest of the part of `classes` on which backbone tuning depends.

    Tuning uses only the seen classes, and their text embeddings only if they have no attributes.
    """
    seen_classes = classes.select_rows(~classes.unseen)
    has_attributes = seen_classes.descriptor.size > 0
    descriptors = {TABLE: seen_classes.descriptor} if has_attributes else seen_classes.text
    descriptor_digests = {
        source: hashlib.sha256(values.tobytes()).hexdigest()
        for source, values in descriptors.items()
    }
    return hash_json(seen_classes.name.tolist(), seen_classes.withheld.tolist(), descriptor_digests)

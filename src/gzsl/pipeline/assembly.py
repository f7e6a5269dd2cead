"""The step that `train_classifier` and `release` share: completing a fitted model."""

from dataclasses import replace

from gzsl.datasets.backbone_files import get_encoder_file_names
from gzsl.datasets.schema import Images
from gzsl.datasets.sentences import read_sentences
from gzsl.datasets.shards import read_pool_features
from gzsl.inference.verified_files import VerifiedFiles
from gzsl.model.model import Model
from gzsl.pipeline.base import paths
from gzsl.pipeline.base.context import StageContext


def assemble_model(context: StageContext, model: Model, images: Images) -> Model:
    """Return `model` with its encoders and sentences, adapted to the unlabelled images if any."""
    encoder_names = list(model.experts) if images.root is not None else []
    encoder_directories = context.resolve_all(paths.ENCODER_OF)
    encoders = {
        name: VerifiedFiles.from_directory(encoder_directories[name], get_encoder_file_names(name))
        for name in encoder_names
    }
    sentences = read_sentences(context.resolve(paths.SENTENCE_VECTORS))
    model = replace(model, encoders=encoders, sentences=sentences)
    pool_features = read_pool_features(context.resolve(paths.POOL), encoder_names)
    return model if pool_features is None else model.adapt_features(pool_features)

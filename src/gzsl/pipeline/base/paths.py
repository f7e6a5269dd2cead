"""The paths of the stages' outputs, relative to the project directory."""

from pathlib import Path

from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE
from gzsl.datasets.schema import (
    CLASS_TEXT_FILE,
    CLASSES_FILE,
    DESCRIBED_FILE,
    FEATURES_DIRECTORY,
    IMAGES_FILE,
    RELEASE_FILE,
    SUMMARY_FILE,
)

SURVEY = Path("data/survey.json")
SPLIT = Path("data/split")
IMAGES = SPLIT / IMAGES_FILE
RELEASED_IMAGES = SPLIT / RELEASE_FILE
CLASSES = SPLIT / CLASSES_FILE
SPLIT_SUMMARY = SPLIT / SUMMARY_FILE
CLASS_TEXT = SPLIT / CLASS_TEXT_FILE
PRECOMPUTED_FEATURES = SPLIT / FEATURES_DIRECTORY
LANGUAGE_REVISION = SPLIT / "language.json"
DESCRIBED = SPLIT.with_name(DESCRIBED_FILE)
SENTENCE_VECTORS = Path("data/sentences.safetensors")
LANGUAGE_FEATURES = Path("data/features/language")
PRETRAINED_FEATURES = Path("data/features/pretrained")
TUNED_FEATURES = Path("data/features/tuned")
POOL = Path("data/features/unlabelled")
SYNTHETIC = Path("data/synthetic.parquet")
LANGUAGE_SYNTHETIC = Path("data/synthetic_language.parquet")
LANGUAGE_MODEL = Path("models/language")
LOWRES = Path("models/lowres")
HIGHRES = Path("models/highres")
HYBRID = Path("models/hybrid")
BASELINE = Path("models/baseline.safetensors")
EVALUATED = Path("models/evaluated")
MODEL = Path("models/gzsl")
LOWRES_CURVE = Path("results/curves/train_lowres.csv")
HIGHRES_CURVE = Path("results/curves/finetune_highres.csv")
HYBRID_CURVE = Path("results/curves/train_hybrid.csv")
SEEN_UNSEEN_CURVE = Path("results/curves/seen_unseen.csv")
CALIBRATION = Path("results/calibration.json")
FOLDS = Path("results/folds.parquet")
CROSS_VALIDATION = Path("results/cross_validation")
FINGERPRINTS = Path("results/fingerprints.json")
METRICS = Path("results/metrics.json")
DETAILS = Path("results/details.json")
PREDICTIONS = Path("results/predictions.parquet")
REPORT = Path("results/report.html")
SHORT_REPORT = Path("results/report.md")

# DVC hashes whole files. A stage that uses only part of a table depends on a digest of that part.
IMAGES_DIGEST = SPLIT / "images.sha256"  # IMAGES without the location of the dataset
TUNING_CLASSES_DIGEST = Path("data/tuning_classes.sha256")  # the part of DESCRIBED that tuning uses

# Outputs by encoder name. Without a language model, those of LANGUAGE are skip markers.
FEATURES_OF = {BACKBONE: TUNED_FEATURES, LANGUAGE: LANGUAGE_FEATURES}
SYNTHETIC_OF = {BACKBONE: SYNTHETIC, LANGUAGE: LANGUAGE_SYNTHETIC}
ENCODER_OF = {BACKBONE: HIGHRES, LANGUAGE: LANGUAGE_MODEL}

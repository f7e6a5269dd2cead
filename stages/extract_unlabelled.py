"""Entry point of the stage `extract_unlabelled`."""

from gzsl.pipeline.extract_unlabelled import extract_unlabelled_features
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(extract_unlabelled_features)

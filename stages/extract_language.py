"""Entry point of the stage `extract_language`."""

from gzsl.pipeline.extract_language import extract_language_features
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(extract_language_features)

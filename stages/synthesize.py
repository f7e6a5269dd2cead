"""Entry point of the stage `synthesize`."""

from gzsl.pipeline.synthesize import synthesize_features
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(synthesize_features)

"""Entry point of the stage `train_classifier`."""

from gzsl.pipeline.train_classifier import train_classifier
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(train_classifier)

"""Entry point of the stage `train_hybrid`."""

from gzsl.pipeline.train_hybrid import train_hybrid_models
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(train_hybrid_models)

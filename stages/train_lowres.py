"""Entry point of the stage `train_lowres`."""

from gzsl.pipeline.train_lowres import train_low_resolution
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(train_low_resolution)

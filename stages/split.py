"""Entry point of the stage `split`."""

from gzsl.pipeline.split import split_dataset
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(split_dataset)

"""Entry point of the stage `demo`."""

from gzsl.pipeline.demo import draw_demo_dataset
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(draw_demo_dataset)

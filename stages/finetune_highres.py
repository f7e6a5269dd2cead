"""Entry point of the stage `finetune_highres`."""

from gzsl.pipeline.finetune_highres import finetune_high_resolution
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(finetune_high_resolution)

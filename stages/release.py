"""Entry point of the stage `release`."""

from gzsl.pipeline.release import release_model
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(release_model)

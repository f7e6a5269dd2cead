"""Entry point of the stage `cross_validate`."""

from gzsl.pipeline.cross_validate import cross_validate_gaussian_model
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(cross_validate_gaussian_model)

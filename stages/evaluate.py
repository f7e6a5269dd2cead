"""Entry point of the stage `evaluate`."""

from gzsl.pipeline.evaluate import evaluate_test_images
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(evaluate_test_images)

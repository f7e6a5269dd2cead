"""Entry point of the stage `describe`."""

from gzsl.pipeline.describe import describe_classes
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(describe_classes)

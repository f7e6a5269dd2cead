"""Entry point of the stage `report`."""

from gzsl.pipeline.report import write_report
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(write_report)

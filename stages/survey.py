"""Entry point of the stage `survey`."""

from gzsl.pipeline.survey import survey_inputs
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(survey_inputs)

"""Entry point of the stage `extract`, whose argument is `pretrained` or `tuned`."""

import sys

from gzsl.pipeline.extract import extract_pretrained_features, extract_tuned_features
from stages.running import run_stage

if __name__ == "__main__":
    run_stage(extract_tuned_features if sys.argv[1:] == ["tuned"] else extract_pretrained_features)

"""In-memory training: the stages `train_hybrid`, `synthesize` and `train_classifier`."""

from collections.abc import Mapping

from gzsl.config.params import Params
from gzsl.hybrid.synthesis import synthesize_unseen
from gzsl.hybrid.trainer import train_hybrids
from gzsl.model.assembly import FitResult, fit_model
from gzsl.model_selection.folds import Problem
from gzsl.runtime.checkpoint import NO_RESUME, ResumeDir
from gzsl.runtime.device import Runtime


def train_model(
    problems: Mapping[str, Problem], params: Params, resume: ResumeDir = NO_RESUME
) -> FitResult:
    """Train a hybrid for each of `problems` (by encoder), and fit the calibrated classifier.

    `resume` holds the checkpoints from which an interrupted call continues.
    """
    runtime = Runtime.from_settings(params.runtime)
    seed = params.seed
    hybrids = {}
    synthetic = {}
    for name, problem in problems.items():
        hybrid_resume = resume / "hybrid" / name
        hybrids[name] = train_hybrids(problem, params.hybrid, seed, runtime, hybrid_resume)[0]
        synthetic[name] = synthesize_unseen(
            hybrids[name].final, problem.classes, params.synthesize, seed
        )
    return fit_model(
        problems,
        hybrids,
        synthetic,
        params.synthesize,
        params.train_classifier,
        seed,
        resume / "classifier",
    )

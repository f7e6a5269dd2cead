"""The search for the Gaussian model's hyperparameters, on class folds."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from gzsl.classifiers.gaussian import Gaussian, GaussianHyperparameters
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.datasets.schema import TABLE
from gzsl.metrics.accuracy import SeenUnseenMargins, compute_ausuc
from gzsl.model_selection.folds import Fold, Problem
from gzsl.model_selection.projection import project_problem
from gzsl.runtime.checkpoint import NO_RESUME, ResumeDir

# Regularization strengths differ by factors of about 3, since folds cannot resolve finer steps.
# Those that transform the descriptors come first, because the optima of the others depend on them.
_SEARCH_GRID = {
    "balance": (0.0, 0.5, 1.0),
    "ridge": (0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
    "power": (0.5, 1.0),
    "shrinkage": (0.3, 1.0, 3.0, 10.0),
    "error_weight": (0.1, 0.3, 1.0, 3.0),
    "crowding": (0.0, 0.15, 0.3),
    "seen_scale": (1.0, 1.15, 1.4),
}
_SOURCE_WEIGHT_GRID = (0.0, 0.3, 1.0)
# Names predict a class's appearance less well than attributes do, so they need a stronger ridge.
_TEXT_ONLY_DEFAULTS = GaussianHyperparameters(ridge=0.3)
# With few classes, the regression residuals lie along the directions that separate those classes,
# so their covariance is made nearly isotropic. A search on so few classes only adds noise.
FEW_CLASS_HYPERPARAMETERS = GaussianHyperparameters(
    ridge=1.0, error_weight=0.03, shrinkage=30.0, crowding=0.0
)
_MIN_RELATIVE_IMPROVEMENT = 0.02  # of the error 100 − ausuc; smaller gains are mostly noise


def _get_search_grid(sources: list[str]) -> dict[str, tuple[float, ...]]:
    """Return the grid for these descriptor `sources`, starting with their weights if several."""
    grid: dict[str, tuple[float, ...]] = {}
    if len(sources) > 1:
        grid = {f"{source}_weight": _SOURCE_WEIGHT_GRID for source in sources}
    unused = () if TABLE in sources else ("balance", "power")
    return grid | {name: values for name, values in _SEARCH_GRID.items() if name not in unused}


def compute_fold_margins(model: Gaussian, fold: Fold) -> SeenUnseenMargins:
    """Score the held-out rows of `fold` with `model`, which was fitted on `fold.task`."""
    head = model.head(fold.task.descriptors, fold.task.unseen)
    return head.margins(model.embed(fold.features), fold.labels)


class HyperparameterSearch:
    """Searches on subsets of `folds`, with one cache of the trials that they have in common."""

    def __init__(self, folds: Sequence[Fold]) -> None:
        self.folds = folds
        self._statistics = [GaussianStatistics(fold.task) for fold in folds]
        self._margin_cache: dict[tuple[GaussianHyperparameters, int], SeenUnseenMargins] = {}

    def fit_fold(self, hyperparameters: GaussianHyperparameters, fold_index: int) -> Gaussian:
        """Return the model of one fold's training rows. It can classify but not sample."""
        return self._statistics[fold_index].fit(hyperparameters, for_sampling=False)

    def find_best(
        self, fold_indices: Sequence[int], resume: ResumeDir = NO_RESUME
    ) -> GaussianHyperparameters:
        """Maximize the pooled ausuc of the folds `fold_indices` by one pass of coordinate search.

        The result of each trial is checkpointed in `resume`.
        """

        def compute_pooled_ausuc(hyperparameters: GaussianHyperparameters) -> float:
            margins = [self._get_margins(hyperparameters, index) for index in fold_indices]
            return compute_ausuc(SeenUnseenMargins.pool(margins))

        def compute_error(hyperparameters: GaussianHyperparameters) -> float:
            checkpoint = resume / " ".join(map(str, astuple(hyperparameters)))
            return 100 - checkpoint.number(lambda: compute_pooled_ausuc(hyperparameters))

        sources = list(self.folds[0].task.get_source_slices())
        best = GaussianHyperparameters() if TABLE in sources else _TEXT_ONLY_DEFAULTS
        best_error = compute_error(best)
        for name, values in _get_search_grid(sources).items():
            candidates = [
                replace(best, **{name: value}) for value in values if value != getattr(best, name)
            ]
            errors = [compute_error(candidate) for candidate in candidates]
            if min(errors) < best_error * (1 - _MIN_RELATIVE_IMPROVEMENT):
                best_error = min(errors)
                best = candidates[errors.index(best_error)]
        return best

    def _get_margins(
        self, hyperparameters: GaussianHyperparameters, fold_index: int
    ) -> SeenUnseenMargins:
        key = (hyperparameters, fold_index)
        if key not in self._margin_cache:
            model = self.fit_fold(hyperparameters, fold_index)
            self._margin_cache[key] = compute_fold_margins(model, self.folds[fold_index])
        return self._margin_cache[key]


def search_hyperparameters(
    folds: Sequence[Fold], resume: ResumeDir = NO_RESUME
) -> GaussianHyperparameters:
    """Return the best hyperparameters on all of `folds`, checkpointing each trial in `resume`."""
    return HyperparameterSearch(folds).find_best(range(len(folds)), resume)


def choose_hyperparameters(
    problem: Problem, resume: ResumeDir = NO_RESUME
) -> GaussianHyperparameters:
    """Search on the leakage-free class folds, or return fixed values if there are few classes."""
    if problem.image_folds is not None:
        return FEW_CLASS_HYPERPARAMETERS
    return search_hyperparameters(project_problem(problem).leakage_free_folds, resume)

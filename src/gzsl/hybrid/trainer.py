"""The training loop of a hybrid, which is the same for all methods."""

import torch
from torch import Tensor
from tqdm import tqdm

from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.classifiers.task import Task
from gzsl.config.hybrid import HybridSettings
from gzsl.datasets.sampling import BalancedSampler
from gzsl.hybrid.methods import build_architecture
from gzsl.hybrid.models import Hybrid
from gzsl.hybrid.objective import Objective, Terms
from gzsl.hybrid.serialization import Hybrids
from gzsl.model_selection.folds import Problem
from gzsl.model_selection.search import choose_hyperparameters
from gzsl.runtime.checkpoint import NO_RESUME, ResumeDir
from gzsl.runtime.device import Runtime, fork_seeded_rng
from gzsl.runtime.training_loop import Curve, TrainingLoop

_ADAM_BETAS = (0.5, 0.999)


class Trainer:
    """The objective, the optimizers and the preprocessed training features, on the device."""

    def __init__(
        self, model: Hybrid, task: Task, settings: HybridSettings, runtime: Runtime
    ) -> None:
        self.settings = settings
        self.runtime = runtime
        self.features = torch.empty(len(task.rows), model.width, device=runtime.device)
        for chunk in model.iter_chunks(len(task.rows)):
            self.features[chunk] = model.preprocess(task.features[task.rows[chunk]])
        self.objective = Objective(model, task, settings).to(runtime.device)
        critic_parameters = [
            parameter for term in self.objective.adversaries for parameter in term.parameters()
        ]
        critic_ids = set(map(id, critic_parameters))
        model_parameters = [
            parameter
            for parameter in self.objective.parameters()
            if id(parameter) not in critic_ids
        ]
        self.optimizers = [
            torch.optim.Adam([{"params": parameters}], settings.rate, _ADAM_BETAS, fused=True)
            for parameters in (critic_parameters, model_parameters)
        ]
        self.labels = task.get_seen_indices().to(runtime.device)
        self.sampler = BalancedSampler(self.labels)

    def step(self) -> Terms:
        """Update the critics `critic_steps` times, and then all other networks once.

        Return the last update's weighted losses by name, with their sum as `loss`.
        """
        critic_optimizer, model_optimizer = self.optimizers
        for _ in range(self.settings.critic_steps if self.objective.adversaries else 0):
            with self.runtime.autocast():
                critic_loss = self.objective.critic_loss(*self._sample_batch())
            _update_parameters(critic_optimizer, critic_loss)
        with self.runtime.autocast():
            terms = self.objective.terms(*self._sample_batch())
        if terms:
            terms = {"loss": torch.stack(list(terms.values())).sum(), **terms}
            _update_parameters(model_optimizer, terms["loss"])
        return terms

    def _sample_batch(self) -> tuple[Tensor, Tensor]:
        rows = self.sampler(self.settings.batch_size)
        return self.features[rows], self.labels[rows]


def _update_parameters(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one step on `loss`, computing gradients only for the parameters of `optimizer`."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def init_hybrid(
    task: Task, hyperparameters: GaussianHyperparameters, settings: HybridSettings
) -> Hybrid:
    """Fit the Gaussian model on `task`, and return it in a hybrid with untrained networks."""
    gaussian = GaussianStatistics(task).fit(hyperparameters)
    model = Hybrid.build(gaussian, build_architecture(settings))
    for chunk in model.iter_chunks(len(task.rows)):
        model.update_feature_statistics(task.features[task.rows[chunk]])
    model.generator = model.build_generator()
    return model


def train_hybrid(
    task: Task,
    hyperparameters: GaussianHyperparameters,
    settings: HybridSettings,
    seed: int,
    runtime: Runtime,
    resume: ResumeDir,
    progress_bar: tqdm,
) -> tuple[Hybrid, Curve]:
    """Train a hybrid on `task`. Return it on the CPU in evaluation mode, with its loss curve.

    Training continues from a checkpoint in `resume`, if any. Raise `GzslError` if it diverges.
    """
    with fork_seeded_rng(seed), torch.enable_grad():
        model = init_hybrid(task, hyperparameters, settings)
        trainer = Trainer(model, task, settings, runtime)
        loop = TrainingLoop(trainer.optimizers, settings.steps, "hybrid.rate", resume)
        progress_bar.update(loop.done)
        for _ in loop.remaining:
            loop.advance(trainer.step())
            progress_bar.update()
    model.zero_grad()
    return model.cpu().eval(), loop.curve


def is_closed_form(problem: Problem, settings: HybridSettings) -> bool:
    """Return whether the Gaussian model is the classifier, with no network or softmax trained.

    That holds for the default architecture with few seen classes, where training does not help,
    and for any architecture if there is no fold to validate it on.
    """
    if problem.image_folds is None:
        return False
    is_default_architecture = (
        settings.method == "contrastive"
        and settings.generator_file == "anchored"
        and not settings.terms
    )
    return is_default_architecture or not problem.image_folds


def train_hybrids(
    problem: Problem,
    settings: HybridSettings,
    seed: int,
    runtime: Runtime,
    resume: ResumeDir = NO_RESUME,
) -> tuple[Hybrids, Curve]:
    """Return the final model and one for each fitting fold, and the final model's loss curve.

    A closed-form problem gets an untrained final model and no fold models.
    """
    hyperparameters = choose_hyperparameters(problem, resume / "choices")
    if is_closed_form(problem, settings):
        with fork_seeded_rng(seed):
            return Hybrids(init_hybrid(problem.task, hyperparameters, settings).eval(), []), []
    tasks = [problem.task, *(fold.task for fold in problem.fitting_folds)]
    step_count = len(tasks) * settings.steps
    with tqdm(total=step_count, desc="hybrid", unit="step", delay=2) as progress_bar:
        (final_model, curve), *fold_results = (
            train_hybrid(
                task, hyperparameters, settings, seed, runtime, resume / str(index), progress_bar
            )
            for index, task in enumerate(tasks)
        )
    return Hybrids(final_model, [model for model, _ in fold_results]), curve

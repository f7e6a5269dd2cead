"""The training objective of a hybrid: the weighted loss terms of its method, on one task."""

from torch import Tensor, nn

from gzsl.classifiers.task import Task
from gzsl.config.hybrid import HybridSettings
from gzsl.hybrid.methods import get_weighted_terms
from gzsl.hybrid.models import Hybrid
from gzsl.hybrid.terms.base import AdversarialTerm, Batch

Terms = dict[str, Tensor]


class Objective(nn.Module):
    """A hybrid together with the networks and per-class tensors that only training needs."""

    conditions: Tensor  # (seen classes, condition width)
    descriptors: Tensor  # (seen classes, descriptor width)

    def __init__(self, model: Hybrid, task: Task, settings: HybridSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        seen = ~task.unseen
        conditions = model.compute_conditions(task.descriptors, task.unseen)
        self.register_buffer("conditions", conditions[seen])
        self.register_buffer("descriptors", model.embed_descriptors(task.descriptors)[seen])
        terms = get_weighted_terms(settings)
        self.weights = {name: weight for name, (_, weight) in terms.items()}
        self.parts = nn.ModuleList(term_class(model, settings) for term_class, _ in terms.values())
        self.adversaries = [term for term in self.parts if isinstance(term, AdversarialTerm)]
        has_plugin_terms = bool(self.weights.keys() & settings.terms)
        self.trains_generator = bool(self.adversaries) or has_plugin_terms

    def critic_loss(self, real: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the critics' losses, for the same arguments as `terms`."""
        batch = self._build_batch(real, labels, trains_generator=False)
        first_loss, *other_losses = (term.critic_loss(batch) for term in self.adversaries)
        return sum(other_losses, first_loss)

    def terms(self, real: Tensor, labels: Tensor) -> Terms:
        """Return the weighted losses by name, whose sum the generator and the embedding minimize.

        `real` `(B, width)` holds preprocessed features, and `labels` `(B,)` the indices of their
        classes among the seen classes.
        """
        batch = self._build_batch(real, labels, self.trains_generator)
        weighted_terms = zip(self.weights.items(), self.parts, strict=True)
        return {name: weight * term(batch) for (name, weight), term in weighted_terms}

    def _build_batch(self, real: Tensor, labels: Tensor, trains_generator: bool) -> Batch:
        return Batch(
            model=self.model,
            real=real,
            labels=labels,
            conditions=self.conditions,
            descriptors=self.descriptors,
            feedback=self.settings.feedback,
            trains_generator=trains_generator,
        )

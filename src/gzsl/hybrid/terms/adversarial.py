"""The adversarial value V, which the critic maximizes and the generator minimizes."""

import torch
from torch import Tensor

from gzsl.config.hybrid import HybridSettings
from gzsl.hybrid import losses
from gzsl.hybrid.models import Hybrid
from gzsl.hybrid.networks import PairNet
from gzsl.hybrid.terms.base import AdversarialTerm, Batch

_VALUE_FUNCTIONS = {
    "logistic": losses.compute_logistic_value,
    "wasserstein": losses.compute_wasserstein_value,
}


class AdversarialValue(AdversarialTerm):
    """V of a conditional critic D(x, a), in the form that `hybrid.adversary` names."""

    def __init__(self, model: Hybrid, settings: HybridSettings) -> None:
        super().__init__(model, settings)
        self.critic = PairNet(model.width, model.condition_width, settings.hidden, 1)

    def forward(self, batch: Batch) -> Tensor:
        conditions = batch.conditions[batch.labels]
        features = torch.stack([batch.real, batch.synthetic])
        inputs = batch.model.compute_critic_input(features, conditions)
        real_scores, synthetic_scores = self.critic(inputs, conditions)[..., 0]
        return _VALUE_FUNCTIONS[self.settings.adversary](real_scores, synthetic_scores)

    def critic_loss(self, batch: Batch) -> Tensor:
        """Return −V, plus the gradient penalty if the adversary is `wasserstein`."""
        loss = -self.forward(batch)
        if self.settings.adversary != "wasserstein":
            return loss
        conditions = batch.conditions[batch.labels]
        fractions = torch.rand(len(batch.real), 1, device=batch.real.device)
        interpolated = batch.real.lerp(batch.synthetic, fractions)
        inputs = batch.model.compute_critic_input(interpolated, conditions)
        gradients = self.critic.compute_input_gradients(inputs, conditions)
        return loss + self.settings.penalty * losses.compute_gradient_penalty(gradients)

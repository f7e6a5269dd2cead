"""CE-GZSL's losses as the paper writes them: concatenated pairs, an autograd penalty, and fp32.

This is the reference for the restructured losses of `gzsl.hybrid`. It uses the same weights and
draws the same random numbers, so the values and gradients of the two must agree.
"""

from typing import Any, override

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, linear, normalize

from gzsl.hybrid.networks import NEGATIVE_SLOPE
from gzsl.hybrid.objective import Objective, Terms

# The index in `Objective.parts` of the term that owns each network.
_TERM_INDICES = {"critic": 0, "projection": 1, "comparator": 2}


def _forward_concatenated(network: Any, inputs: Tensor, descriptors: Tensor) -> Tensor:
    """Apply a conditional MLP to `[inputs, descriptors]` with one first-layer weight matrix."""
    weight = torch.cat([network.from_x.weight, network.from_c.weight], 1)
    hidden = linear(torch.cat([inputs, descriptors], 1), weight, network.from_x.bias)
    output: Tensor = network.out(leaky_relu(hidden, NEGATIVE_SLOPE))
    return output


class Transcription(Objective):
    """The contrastive method's objective with `anchor: none` and the Wasserstein adversary.

    Features `real` are `(batch, width)`, and `labels` are `(batch,)`.
    """

    @override
    def critic_loss(self, real: Tensor, labels: Tensor) -> Tensor:
        """Return `penalty * E[(‖∇D(x̂, a)‖ - 1)²] - V`, with x̂ between real and synthetic."""
        descriptors = self.descriptors[labels]
        synthetic = self._generate_features(descriptors).detach()
        alpha = torch.rand(len(real), 1)
        interpolated = ((1 - alpha) * real + alpha * synthetic).requires_grad_()
        scores = _forward_concatenated(self._get_network("critic"), interpolated, descriptors)
        (gradients,) = torch.autograd.grad(scores.sum(), interpolated, create_graph=True)
        gradient_penalty: Tensor = ((gradients.norm(dim=1) - 1) ** 2).mean()
        distance = self._estimate_wasserstein_distance(real, synthetic, descriptors)
        return self.settings.penalty * gradient_penalty - distance

    @override
    def terms(self, real: Tensor, labels: Tensor) -> Terms:
        """Return the adversarial value `V`, and the weighted `L_instance` and `L_class`."""
        settings = self.settings
        descriptors = self.descriptors[labels]
        synthetic = self._generate_features(descriptors)
        # Equal to `synthetic`, with the gradient to the generator scaled by `feedback`.
        scaled = settings.feedback * synthetic + (1 - settings.feedback) * synthetic.detach()
        embeddings = self.model.map(torch.cat([real, scaled]))
        embedding_labels = labels.repeat(2)
        instance_loss = self._compute_instance_loss(embeddings, embedding_labels)
        class_loss = self._compute_class_loss(embeddings, embedding_labels)
        return {
            "V": self._estimate_wasserstein_distance(real, synthetic, descriptors),
            "L_instance": settings.instance_weight * instance_loss,
            "L_class": settings.class_weight * class_loss,
        }

    def _get_network(self, name: str) -> Any:
        return getattr(self.parts[_TERM_INDICES[name]], name)

    def _generate_features(self, descriptors: Tensor) -> Tensor:
        generator = self.model.get_submodule("generator.network")
        return _forward_concatenated(generator, torch.randn_like(descriptors), descriptors).relu()

    def _estimate_wasserstein_distance(
        self, real: Tensor, synthetic: Tensor, descriptors: Tensor
    ) -> Tensor:
        """Return `V = E[D(real, a)] - E[D(synthetic, a)]`."""
        critic = self._get_network("critic")
        real_scores = _forward_concatenated(critic, real, descriptors)
        synthetic_scores = _forward_concatenated(critic, synthetic, descriptors)
        return real_scores.mean() - synthetic_scores.mean()

    def _compute_instance_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the supervised contrastive loss, in which rows of one class are positives."""
        projections = normalize(self._get_network("projection")(embeddings))
        off_diagonal = 1 - torch.eye(len(embeddings))
        similarities = (projections @ projections.T / self.settings.temperature).exp()
        probabilities = similarities / (similarities * off_diagonal).sum(1, keepdim=True)
        positives = off_diagonal * (labels[:, None] == labels)
        return -((probabilities.log() * positives).sum(1) / positives.sum(1)).mean()

    def _compute_class_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the comparator's scores of every (row, class) pair."""
        row_count = len(embeddings)
        class_count = len(self.descriptors)
        pair_scores = _forward_concatenated(
            self._get_network("comparator"),
            embeddings.repeat_interleave(class_count, 0),
            self.descriptors.repeat(row_count, 1),
        )
        scores = (pair_scores.view(-1, class_count).sigmoid() / self.settings.temperature).exp()
        target_probabilities = scores[torch.arange(row_count), labels] / scores.sum(1)
        return -target_probabilities.log().mean()

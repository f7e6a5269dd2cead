"""One optimizer step for the backbone and its head, parallel over threads and processes."""

import copy
import math
from concurrent.futures import Executor

import torch
from timm.layers import DropPath
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gzsl.config.tuning import TuningSettings
from gzsl.encoders.base import Encoder
from gzsl.encoders.fusion import select_attention_kernel
from gzsl.runtime import distributed
from gzsl.runtime.device import Runtime
from gzsl.runtime.operators import add_each, copy_each

_HEAD_LEARNING_RATE_FACTOR = 10  # relative to the backbone's learning rate
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 1.0
# Limits of a micro-batch on a CPU, so that its activations fit in the cache of one core.
_MAX_CPU_TOKENS = 1100
_MAX_CPU_IMAGES = 16
_METRIC_NAMES = ("loss", "accuracy")


class TrainStep:
    """Mixed-precision AdamW training of `backbone` and `head`, which move to `runtime.device`.

    The optimizer updates fp32 master weights, and the gradients come from a copy in
    `runtime.dtype`. A batch is split into micro-batches whose gradients are summed in a fixed
    order, so the result does not depend on thread scheduling.

    Attributes:
        weights: The backbone's trainable master weights.
        streams: The number of micro-batches to run concurrently: the pool size for `step`.
    """

    def __init__(
        self, backbone: Encoder, head: nn.Module, settings: TuningSettings, runtime: Runtime
    ) -> None:
        self._device = runtime.device
        self._head = head.to(runtime.device)
        self.weights = _get_trainable_parameters(backbone.to(runtime.device))
        self._compute_backbone = _copy_for_training(backbone, runtime)
        self._compute_weights = _get_trainable_parameters(self._compute_backbone)
        parameter_groups = _build_parameter_groups(backbone, head, settings)
        self.optimiser = torch.optim.AdamW(parameter_groups, fused=True)

        self._micro_batch_size = settings.batch_size
        if self._device.type == "cpu":
            images_in_cache = max(1, _MAX_CPU_TOKENS // backbone.token_count)
            self._micro_batch_size = min(images_in_cache, _MAX_CPU_IMAGES)
        micro_batch_count = math.ceil(settings.batch_size / self._micro_batch_size)
        self.streams = min(torch.get_num_threads(), micro_batch_count)

        # The gradients and the metrics are views of one flat buffer, so one all-reduce sums them.
        parameters = [*self.weights, *head.parameters()]
        sizes = [*(parameter.numel() for parameter in parameters), len(_METRIC_NAMES)]
        self._flat_buffer = torch.zeros(sum(sizes), device=self._device)
        *flat_gradients, self._metrics = self._flat_buffer.split(sizes)
        self._accumulators = []
        for parameter, flat_gradient in zip(parameters, flat_gradients, strict=True):
            gradient = flat_gradient.view_as(parameter)
            parameter.grad = gradient
            self._accumulators.append(gradient)
        self._accumulators.append(self._metrics)

    @torch.no_grad()
    def step(
        self, pixels: Tensor, labels: Tensor, global_batch_size: int, pool: Executor
    ) -> dict[str, Tensor]:
        """Update the weights, and return the global batch's 'loss' and 'accuracy' (in percent).

        Args:
            pixels: This process's part of the batch, `(rows, size, size, 3)`.
            labels: The class indices of those images, `(rows,)`.
            global_batch_size: The number of images over all processes.
            pool: The executor that runs the micro-batches.
        """
        pixels = pixels.to(self._device, non_blocking=True)
        labels = labels.to(self._device, non_blocking=True)
        copy_each(self._compute_weights, self.weights)
        self._flat_buffer.zero_()

        def run_micro_batch(start: int) -> list[Tensor]:
            rows = slice(start, start + self._micro_batch_size)
            return self._compute_gradients(pixels[rows], labels[rows], global_batch_size)

        for gradients in pool.map(run_micro_batch, range(0, len(labels), self._micro_batch_size)):
            add_each(self._accumulators, gradients)
        distributed.all_reduce_sum(self._flat_buffer)
        nn.utils.clip_grad_norm_(self.weights, _MAX_GRADIENT_NORM)
        self.optimiser.step()
        return dict(zip(_METRIC_NAMES, self._metrics.clone(), strict=True))

    @torch.enable_grad()
    def _compute_gradients(
        self, pixels: Tensor, labels: Tensor, global_batch_size: int
    ) -> list[Tensor]:
        """Return a micro-batch's contribution to each gradient, followed by that to the metrics."""
        logits = self._head(self._compute_backbone(pixels))
        loss = cross_entropy(logits, labels, reduction="sum") / global_batch_size
        parameters = [*self._compute_weights, *self._head.parameters()]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        correct_count = (logits.argmax(1) == labels).sum()
        accuracy = 100 * correct_count / global_batch_size
        return [*gradients, torch.stack([loss.detach(), accuracy])]


def _get_trainable_parameters(backbone: Encoder) -> list[Tensor]:
    return [parameter for parameter in backbone.parameters() if parameter.requires_grad]


def _build_parameter_groups(
    backbone: Encoder, head: nn.Module, settings: TuningSettings
) -> list[dict]:
    """Return groups with layer-wise learning rate decay, and weight decay on matrices only."""
    network = backbone.network
    no_decay_names = {name for name, parameter in network.named_parameters() if parameter.ndim != 2}
    backbone_groups = param_groups_layer_decay(
        network, _WEIGHT_DECAY, no_decay_names, layer_decay=settings.layer_decay
    )
    for group in backbone_groups:
        group["lr"] = settings.rate * group.pop("lr_scale")
    head_group = {
        "params": list(head.parameters()),
        "lr": _HEAD_LEARNING_RATE_FACTOR * settings.rate,
        "weight_decay": 0,
    }
    return [*backbone_groups, head_group]


def _copy_for_training(backbone: Encoder, runtime: Runtime) -> Encoder:
    """Return a deterministic copy in `runtime.dtype` that treats each image independently.

    Batch normalization keeps its pretrained statistics, and dropout is disabled. The other modules
    are in training mode, because some networks cache functions of their weights in evaluation
    mode. In fp32 the copy shares the weights of `backbone`.
    """
    shared_weights = {
        id(weight): weight for weight in backbone.parameters() if weight.dtype == runtime.dtype
    }
    backbone_copy = copy.deepcopy(backbone, memo=shared_weights).to(runtime.dtype).train()
    select_attention_kernel(backbone_copy, runtime, training=True)
    for module in backbone_copy.modules():
        if hasattr(module, "running_var") or isinstance(module, nn.Dropout | DropPath):
            module.training = False
    return backbone_copy

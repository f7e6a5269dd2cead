"""The backbone's gradient accumulation and learning rates."""

import pytest
import torch
from support import create_random_backbone
from torch.nn.functional import cross_entropy

from gzsl.config.params import load_params
from gzsl.encoders.timm_encoder import TimmEncoder
from gzsl.finetune.train_step import TrainStep
from gzsl.finetune.trainer import _compute_learning_rate_factor
from gzsl.runtime.device import Runtime
from gzsl.runtime.threads import open_thread_pool

FP32_RUNTIME = Runtime(torch.device("cpu"), torch.float32, 1)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_micro_batch_gradients_sum_to_the_batch_gradient(name, tmp_path):
    backbone = create_random_backbone(name, tmp_path).with_size(32)
    head = torch.nn.Linear(backbone.width, 5)
    pixels = torch.randint(256, (40, 32, 32, 3), dtype=torch.uint8)
    labels = torch.arange(40) % 5
    expected_loss = cross_entropy(head(backbone(pixels)), labels)
    expected_loss.backward()
    torch.nn.utils.clip_grad_norm_(backbone.parameters(), 1.0)
    parameters = [*backbone.parameters(), *head.parameters()]
    expected_gradients = [parameter.grad for parameter in parameters]
    train_step = TrainStep(backbone, head, load_params().train_lowres, FP32_RUNTIME)
    with open_thread_pool(2) as pool:
        metrics = train_step.step(pixels, labels, 40, pool)
    torch.testing.assert_close(metrics["loss"], expected_loss)
    torch.testing.assert_close([parameter.grad for parameter in parameters], expected_gradients)


def test_learning_rate_decays_toward_earlier_blocks(weights):
    backbone = TimmEncoder.from_pretrained("test_vit", weights)
    settings = load_params().train_lowres
    train_step = TrainStep(backbone, torch.nn.Linear(64, 5), settings, FP32_RUNTIME)
    learning_rates = {
        parameter: group["lr"]
        for group in train_step.optimiser.param_groups
        for parameter in group["params"]
    }
    vit = backbone.network
    parameters = [vit.pos_embed, *(block.mlp.fc1.weight for block in vit.blocks), vit.norm.weight]
    expected = [settings.rate * settings.layer_decay**power for power in (6, 5, 4, 3, 2, 1, 0, 0)]
    assert [learning_rates[parameter] for parameter in parameters] == pytest.approx(expected)


@pytest.mark.parametrize("step_count", [1, 2, 33, 500])
def test_first_step_has_a_low_learning_rate(step_count):
    assert 0 < _compute_learning_rate_factor(0, step_count) <= 0.05

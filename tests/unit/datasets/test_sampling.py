"""Class-stratified sampling of rows."""

import pytest
import torch

from gzsl.datasets.sampling import BalancedSampler


def test_sampler_balances_unequal_classes():
    torch.manual_seed(0)
    labels = torch.tensor([5] * 500 + [2] + [9] * 20)
    counts = labels[BalancedSampler(labels)(9000)].unique(return_counts=True)[1]
    assert counts.tolist() == pytest.approx([3000] * 3, abs=200)

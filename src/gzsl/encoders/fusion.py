"""Kernel selection and operator fusion for timm's layers, which keep their mathematical form."""

from typing import Any

import torch
from timm.layers import GELUTanh, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import nn

from gzsl.runtime.device import Runtime
from gzsl.runtime.operators import build_fast_linear


def select_attention_kernel(network: nn.Module, runtime: Runtime, training: bool) -> None:
    """Set `fused_attn` on each attention layer of `network` to the faster implementation.

    In bf16 on a CPU, explicit matrix products are faster than torch's fused attention, except for
    inference with AMX. Everywhere else the fused kernel is faster.
    """
    has_amx = bool(torch.cpu.get_capabilities().get("amx_tile"))
    use_fused_kernel = not runtime.cpu_bf16 or (has_amx and not training)
    module: Any
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = use_fused_kernel


def fuse_blocks(network: nn.Module, batch_token_count: int) -> None:
    """Optimize the ViT blocks of a frozen `network` in place, for bf16 on a CPU.

    Layer scales are folded into the preceding linear layers, GELU is fused with the MLP's first
    layer, and weights are prepacked for inputs of about `batch_token_count` rows.
    """
    blocks: list[Any] = [
        module for module in network.modules() if type(module) is Block and type(module.mlp) is Mlp
    ]
    for block in blocks:
        mlp = block.mlp
        block.ls1 = _fold_layer_scale(block.ls1, block.attn.proj)
        block.ls2 = _fold_layer_scale(block.ls2, mlp.fc2)
        activation = nn.GELU("tanh") if type(mlp.act) is GELUTanh else mlp.act
        if type(activation) is nn.GELU:
            mlp.fc1 = build_fast_linear(mlp.fc1, batch_token_count, activation)
            mlp.act = nn.Identity()
        for parent in (block.attn, mlp):
            for name, layer in list(parent.named_children()):
                if type(layer) is nn.Linear:
                    setattr(parent, name, build_fast_linear(layer, batch_token_count))


def _fold_layer_scale(layer_scale: nn.Module, preceding_layer: nn.Linear) -> nn.Module:
    """Multiply a `LayerScale` into `preceding_layer`, and return the module that replaces it."""
    if not isinstance(layer_scale, LayerScale):
        return layer_scale
    preceding_layer.weight.mul_(layer_scale.gamma[:, None])
    if preceding_layer.bias is not None:
        preceding_layer.bias.mul_(layer_scale.gamma)
    return nn.Identity()

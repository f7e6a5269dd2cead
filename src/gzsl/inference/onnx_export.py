"""Export of a model as one ONNX graph, from pixels of any size to class probabilities."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gzsl.classifiers.linear import LinearHead
from gzsl.encoders.resize import preprocess_batch
from gzsl.ensemble.members import compute_ensemble_embedding
from gzsl.errors import GzslError
from gzsl.inference.predictor import Predictor
from gzsl.io.overwrite import require_replaceable, write_output

_PRODUCER_NAME = "gzsl"
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's file size limit, minus space for the graph
_OPSET_VERSION = 20  # the first with GELU; ONNX Runtime supports it from 1.17


class _Graph(nn.Module):
    """Preprocessing, the encoders and the classifier, as one module."""

    def __init__(self, model: Predictor, head: LinearHead) -> None:
        super().__init__()
        self.ensemble = model.joint
        self.head = head
        self.encoders: Any = nn.ModuleList(
            encoder.copy_for_inference() for encoder in model.load_encoders()
        )
        self.hybrids: Any = nn.ModuleDict(
            {name: member.hybrid for name, member in model.experts.items()}
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` `(batch, height, width, 3)` to probabilities `(batch, classes)`."""
        features = [encoder(preprocess_batch(pixels, encoder.spec)) for encoder in self.encoders]
        embeddings = compute_ensemble_embedding(
            dict(self.hybrids.items()), self.ensemble, torch.cat(features, dim=1)
        )
        return self.head(embeddings).softmax(1)


def write_onnx(model: Predictor, head: LinearHead, path: Path, overwrite: bool) -> None:
    """Write `model` to `path`, with `head` as the linear map from its embeddings to logits.

    Raise `GzslError` if the `onnx` extra is not installed, if the weights exceed 2 GB, or if
    `require_replaceable` rejects `path` and `overwrite`.
    """
    if not find_spec("onnxscript"):
        raise GzslError(
            'ONNX export needs the extra `onnx`: in gzsl\'s directory, run pip install ".[onnx]"'
        )
    require_replaceable(path, "onnx", overwrite)
    graph = _Graph(model, head).eval()
    weight_bytes = sum(tensor.nbytes for tensor in (*graph.parameters(), head.weight))
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise GzslError(
            f"an ONNX file holds at most 2 GB, and this model's weights are "
            f"{weight_bytes / 2**30:.2f} GB: train it with smaller encoders"
        )
    example_pixels = torch.zeros(2, 47, 53, 3, dtype=torch.uint8)
    dynamic_axes = {
        axis: torch.export.Dim(name) for axis, name in enumerate(("batch", "height", "width"))
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph,
            (example_pixels,),
            input_names=["pixels"],
            output_names=["probabilities"],
            dynamic_shapes=[dynamic_axes],
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.model.producer_name = _PRODUCER_NAME
    program.model.producer_version = None
    program.model.metadata_props["classes"] = json.dumps(model.classes_.tolist())
    with write_output(path, "onnx", overwrite) as temp_path:
        program.save(temp_path, external_data=False)

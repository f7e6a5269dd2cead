"""The peers' workloads for benchmarks.speed: python -m benchmarks.peers WORKLOAD ARGUMENT...

This module does not import gzsl, and each workload imports only what a standalone script would,
so that start-up time and peak memory are the peer's own. All arguments are strings.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import timm
import torch

from benchmarks.measuring import dispatch_workload, time_workload

BACKBONE_MODEL = "vit_small_patch14_dinov2.lvd142m"
LANGUAGE_MODEL = "timm/ViT-B-16-SigLIP2"
IMAGE_SIZE = 224
TRAIN_BATCH_SIZE = 32
TRAIN_STEP_COUNT = 3
ENCODER_TITLES = {"backbone": "DINOv2-S", "language": "SigLIP2 B/16"}
# Each inference engine's workload, and the file of `export_models` that it loads.
ENGINES = {
    "OpenVINO": ("openvino", "plain.onnx"),
    "OpenVINO, int8 weights": ("openvino", "weights.xml"),
    "OpenVINO, static int8": ("openvino", "static.xml"),
    "ONNX Runtime": ("onnxruntime", "plain.onnx"),
    "ONNX Runtime, dynamic int8": ("onnxruntime", "dynamic.onnx"),
}
_TORCH_BATCH_SIZE = 64
_ENGINE_BATCH_SIZE = 4
_CALIBRATION_BATCH_COUNT = 8


def _create_backbone(image_size: int = IMAGE_SIZE, class_count: int = 0) -> Any:
    return timm.create_model(
        BACKBONE_MODEL, pretrained=True, img_size=image_size, num_classes=class_count
    )


def _load_language_model() -> tuple[Any, Any]:
    """Return the open_clip model and its preprocessing."""
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"hf-hub:{LANGUAGE_MODEL}")
    return model.eval(), transform


def _load_encoder(encoder_name: str) -> tuple[Any, Any]:
    """Return the image encoder and the preprocessing for a key of `ENCODER_TITLES`."""
    if encoder_name == "backbone":
        model = _create_backbone().eval()
        input_size = (3, IMAGE_SIZE, IMAGE_SIZE)
        config = timm.data.resolve_data_config({"input_size": input_size}, model=model)
        return model, timm.data.create_transform(**config)
    model, transform = _load_language_model()
    return model.visual, transform


def _create_loader(image_directory: str, transform: Any, batch_size: int) -> Iterable[Any]:
    """Return a loader with forked workers; the default start method would import torch in each."""
    dataset = timm.data.ImageDataset(image_directory, transform=transform)
    return torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=torch.get_num_threads(), multiprocessing_context="fork"
    )


def time_extraction(extract_batches: Callable[[], Iterable[Any]], output_path: str) -> None:
    """Time `extract_batches` together with writing its features to the Parquet `output_path`."""
    import pandas as pd

    def extract_and_write() -> None:
        rows = [row for batch in extract_batches() for row in batch]
        pd.DataFrame({"features": rows}).to_parquet(output_path)

    time_workload(extract_and_write)


@torch.inference_mode()
def extract_with_torch(encoder_name: str, image_directory: str, output_path: str) -> None:
    """Time extraction by the stock timm or open_clip loop, in fp32."""
    model, transform = _load_encoder(encoder_name)

    def extract_batches() -> list[Any]:
        loader = _create_loader(image_directory, transform, _TORCH_BATCH_SIZE)
        return [model(pixels).numpy() for pixels, _ in loader]

    time_extraction(extract_batches, output_path)


def export_models(encoder_name: str, image_directory: str, output_directory: str) -> None:
    """Write the model files of `ENGINES`. Static int8 is calibrated on `image_directory`."""
    import nncf
    import openvino
    from onnxruntime.quantization import quantize_dynamic

    model, transform = _load_encoder(encoder_name)
    onnx_path = Path(output_directory, "plain.onnx")
    example_inputs = (torch.zeros(_ENGINE_BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE),)
    torch.onnx.export(model, example_inputs, onnx_path, input_names=["x"], external_data=False)
    dynamic_path = Path(output_directory, "dynamic.onnx")
    quantize_dynamic(onnx_path, dynamic_path, ["MatMul"], per_channel=True, reduce_range=True)

    loader = _create_loader(image_directory, transform, _ENGINE_BATCH_SIZE)
    batches = [pixels.numpy() for pixels, _ in islice(loader, _CALIBRATION_BATCH_COUNT)]
    quantizers = {
        "weights.xml": nncf.compress_weights,
        "static.xml": partial(
            nncf.quantize,
            calibration_dataset=nncf.Dataset(batches),
            model_type=nncf.ModelType.TRANSFORMER,
        ),
    }
    for file_name, quantize in quantizers.items():
        quantized_model = quantize(openvino.Core().read_model(onnx_path))
        openvino.save_model(quantized_model, Path(output_directory, file_name))


def extract_with_onnxruntime(
    encoder_name: str, image_directory: str, output_path: str, model_path: str
) -> None:
    """Time extraction by ONNX Runtime with the model at `model_path`."""
    from onnxruntime import InferenceSession

    session = InferenceSession(model_path)
    transform = _load_encoder(encoder_name)[1]
    loader = _create_loader(image_directory, transform, _ENGINE_BATCH_SIZE)

    def extract_batches() -> list[Any]:
        return [session.run(None, {"x": pixels.numpy()})[0] for pixels, _ in loader]

    time_extraction(extract_batches, output_path)


def extract_with_openvino(
    encoder_name: str, image_directory: str, output_path: str, model_path: str
) -> None:
    """Time extraction by OpenVINO in throughput mode, with the model at `model_path`."""
    from openvino import AsyncInferQueue, Core

    queue = AsyncInferQueue(
        Core().compile_model(model_path, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    )
    transform = _load_encoder(encoder_name)[1]
    loader = _create_loader(image_directory, transform, _ENGINE_BATCH_SIZE)
    outputs = {}

    def store_output(request: Any, batch_index: int) -> None:
        outputs[batch_index] = request.get_output_tensor().data.copy()

    def extract_batches() -> list[Any]:
        for batch_index, (pixels, _) in enumerate(loader):
            queue.start_async(pixels.numpy(), batch_index)
        queue.wait_all()
        return [outputs[batch_index] for batch_index in sorted(outputs)]

    queue.set_callback(store_output)
    time_extraction(extract_batches, output_path)


def time_training_steps(image_size: str, dtype: str) -> None:
    """Time timm's training steps on random pixels, with autocast if `dtype` is torch.bfloat16."""
    size = int(image_size)
    model = _create_backbone(size, TRAIN_BATCH_SIZE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    pixels = torch.randn(TRAIN_BATCH_SIZE, 3, size, size)
    labels = torch.arange(TRAIN_BATCH_SIZE)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == str(torch.bfloat16)):
                loss = torch.nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    time_workload(partial(run_steps, TRAIN_STEP_COUNT), warm_up=partial(run_steps, 1))


@torch.inference_mode()
def classify_zero_shot(source: str, class_directory: str) -> None:
    """Print open_clip's predictions for a directory, or for one image without a data loader.

    The class names are those of the subdirectories of `class_directory`.
    """
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from tokenizers import Tokenizer
    from torch.nn.functional import normalize

    model, transform = _load_language_model()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = Tokenizer.from_file(hf_hub_download(LANGUAGE_MODEL, "tokenizer.json"))
    tokenizer.enable_padding(length=model.context_length)
    class_names = [path.name.lower() for path in sorted(Path(class_directory).iterdir())]
    encodings = tokenizer.encode_batch([f"a photo of a {name}" for name in class_names])
    tokens = torch.tensor([encoding.ids for encoding in encodings], device=device)
    text_embeddings = normalize(model.to(device).encode_text(tokens))
    batches: Iterable[Any]
    if Path(source).is_dir():
        batches = (pixels for pixels, _ in _create_loader(source, transform, _TORCH_BATCH_SIZE))
    else:
        batches = [transform(Image.open(source).convert("RGB"))[None]]
    for pixels in batches:
        scores = model.encode_image(pixels.to(device)) @ text_embeddings.T
        print(scores.argmax(1).tolist())


if __name__ == "__main__":
    dispatch_workload(
        {
            "export": export_models,
            "torch": extract_with_torch,
            "onnxruntime": extract_with_onnxruntime,
            "openvino": extract_with_openvino,
            "training": time_training_steps,
            "zero_shot": classify_zero_shot,
        }
    )

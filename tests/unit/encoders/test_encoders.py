"""Small models of each timm family, served by a mock hub, compared with timm's own output."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from support import create_random_backbone
from torch.nn.functional import cosine_similarity, interpolate, scaled_dot_product_attention

from gzsl.config.params import load_params
from gzsl.encoders.extractor import Extractor
from gzsl.encoders.factory import load_encoder
from gzsl.encoders.fusion import select_attention_kernel
from gzsl.encoders.timm_encoder import TimmEncoder, _resolve_architecture
from gzsl.errors import GzslError
from gzsl.runtime.device import Runtime

FP32_RUNTIME = Runtime(torch.device("cpu"), torch.float32, 1)
BF16_RUNTIME = Runtime(torch.device("cpu"), torch.bfloat16, 1)
VIT_OPTIONS = {"depth": 2, "embed_dim": 64, "num_heads": 2}
OPTIONS_BY_MODEL = {
    "deit_tiny_patch16_224": VIT_OPTIONS,
    "deit_tiny_distilled_patch16_224": VIT_OPTIONS,
    "vit_small_patch14_dinov2": VIT_OPTIONS | {"img_size": 98},
    "vit_small_patch14_reg4_dinov2": VIT_OPTIONS | {"img_size": 98},
    "vit_base_patch16_siglip_224": VIT_OPTIONS,
    "vit_base_patch16_siglip_gap_224": VIT_OPTIONS,
    "vit_base_patch16_clip_224.openai": VIT_OPTIONS,
    "vit_base_patch16_clip_224.laion2b": VIT_OPTIONS,
    "vit_base_mci_224": {"depth": 1},
    "eva02_tiny_patch14_224": VIT_OPTIONS,
    "vit_small_patch16_dinov3": VIT_OPTIONS,
    "resnet18": {"layers": [1, 1, 1, 1], "channels": [8, 16, 16, 32]},
    "convnext_atto": {"depths": [1, 1, 1, 1], "dims": [8, 16, 16, 32]},
    "swin_tiny_patch4_window7_224": {"depths": [2, 1, 1, 1], "embed_dim": 24},
}
# oneDNN's bf16 kernels need AVX-512 on x86.
requires_bf16 = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="this CPU cannot run bf16"
)


@pytest.fixture
def publish_model(tmp_path, monkeypatch):
    """A function that puts a random model on a mock hub, and returns (timm's model, encoder)."""
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: tmp_path / filename
    )

    def publish_model(name):
        torch.manual_seed(0)
        options = OPTIONS_BY_MODEL[name]
        reference_name = name.replace("clip_224.openai", "clip_quickgelu_224")
        reference = timm.create_model(reference_name, **options)
        # timm initializes these near 0 or 1, where an error in their use would not show.
        for key, tensor in reference.state_dict().items():
            if key.endswith(("gamma", "gamma_1", "gamma_2", "bn2.weight", "running_var")):
                tensor.uniform_(0.5, 2)
            elif key.endswith("fc1.weight"):
                tensor.normal_(std=0.2)
        pretrained_config = timm.models.get_pretrained_cfg(name).to_dict(remove_source=True)
        pretrained_config.pop("notes", None)  # the files on the hub have no notes
        config = {
            "architecture": name.partition(".")[0],
            "model_args": options,
            "pretrained_cfg": pretrained_config,
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        save_file(reference.state_dict(), tmp_path / "model.safetensors")
        return reference.eval(), TimmEncoder.from_pretrained("hf-hub:owner/model")

    return publish_model


def draw_noise_images(size, image_count=2):
    shape = (image_count, size, size, 3)
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def normalize_pixels(pixels, reference):
    mean = torch.tensor(reference.pretrained_cfg["mean"])
    std = torch.tensor(reference.pretrained_cfg["std"])
    return ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)


def compute_min_cosine(actual, expected):
    return cosine_similarity(torch.tensor(actual), torch.tensor(expected)).min()


def mock_cpu(monkeypatch, has_amx):
    """Report hardware bf16, with or without AMX, on any CPU."""
    capabilities = {**torch.cpu.get_capabilities(), "amx_tile": has_amx}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr("gzsl.runtime.device._has_bf16", lambda _: True)


@pytest.mark.parametrize("name", OPTIONS_BY_MODEL)
@torch.no_grad()
def test_feature_is_the_input_of_timms_classifier(name, publish_model, tmp_path, monkeypatch):
    reference, encoder = publish_model(name)
    pixels = draw_noise_images(encoder.spec.size)
    classifier = reference.get_classifier()
    if isinstance(classifier, tuple):  # a distilled DeiT has two
        classifier = classifier[0]
    classifier_inputs = []
    classifier.register_forward_pre_hook(lambda _, inputs: classifier_inputs.append(inputs[0]))
    reference(normalize_pixels(pixels, reference))
    encoder.save(tmp_path, "stored")
    monkeypatch.delattr("timm.models._hub.hf_hub_download")
    for candidate in (encoder, load_encoder(tmp_path, "stored")):
        actual = Extractor([candidate], FP32_RUNTIME)(list(pixels))
        np.testing.assert_allclose(actual, classifier_inputs[0], atol=1e-4)


@requires_bf16
@pytest.mark.parametrize("name", OPTIONS_BY_MODEL)
def test_bf16_is_close_at_another_size_and_independent_of_the_batch(name, publish_model):
    _, encoder = publish_model(name)
    encoder = encoder.with_size(7 * (encoder.patch_size or 16))
    images = list(draw_noise_images(encoder.spec.size, 15))
    fp32_extractor = Extractor([encoder], FP32_RUNTIME, full_batches=True)
    bf16_extractor = Extractor([encoder], BF16_RUNTIME, full_batches=True)
    fp32_features = fp32_extractor(images)
    bf16_features = bf16_extractor(images)
    assert not np.array_equal(bf16_features, fp32_features)
    assert compute_min_cosine(bf16_features, fp32_features) > 0.998
    np.testing.assert_array_equal(fp32_extractor(images[11:12])[0], fp32_features[11])
    np.testing.assert_array_equal(bf16_extractor(images[11:12])[0], bf16_features[11])


@requires_bf16
def test_bf16_without_private_operators_agrees(publish_model, monkeypatch):
    _, encoder = publish_model("vit_small_patch14_dinov2")
    images = list(draw_noise_images(98))
    mock_cpu(monkeypatch, has_amx=False)
    expected = Extractor([encoder], BF16_RUNTIME)(images)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert compute_min_cosine(Extractor([encoder], BF16_RUNTIME)(images), expected) > 0.999


def test_amx_runs_fused_attention_and_agrees(publish_model, monkeypatch):
    _, encoder = publish_model("vit_small_patch14_dinov2")
    images = list(draw_noise_images(98))
    # Without oneDNN's packed layers, the bf16 path runs on any CPU.
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    features = {}
    for has_amx in (False, True):
        mock_cpu(monkeypatch, has_amx)
        with patch(
            "torch.nn.functional.scaled_dot_product_attention", wraps=scaled_dot_product_attention
        ) as fused_attention:
            features[has_amx] = Extractor([encoder], BF16_RUNTIME)(images)
        assert fused_attention.call_count == (VIT_OPTIONS["depth"] if has_amx else 0)
    assert compute_min_cosine(features[True], features[False]) > 0.999
    assert compute_min_cosine(features[True], Extractor([encoder], FP32_RUNTIME)(images)) > 0.998


@pytest.mark.parametrize(("runtime", "is_fused"), [(BF16_RUNTIME, False), (FP32_RUNTIME, True)])
def test_training_with_amx_fuses_attention_only_in_fp32(weights, monkeypatch, runtime, is_fused):
    encoder = TimmEncoder.from_pretrained("test_vit", weights)
    mock_cpu(monkeypatch, has_amx=True)
    select_attention_kernel(encoder, runtime, training=True)
    assert {block.attn.fused_attn for block in encoder.network.blocks} == {is_fused}


@pytest.mark.parametrize("name", list(OPTIONS_BY_MODEL)[:4])
def test_resizing_keeps_prefix_tokens_and_matches_timm(name, publish_model):
    reference, backbone = publish_model(name)
    backbone = backbone.with_size(4 * backbone.patch_size)
    original = reference.pos_embed.detach().clone()
    grid_side = reference.patch_embed.grid_size[0]
    prefix_count = original.shape[1] - grid_side**2
    grid = original[0, prefix_count:].T.reshape(1, -1, grid_side, grid_side)
    resized = interpolate(grid, (4, 4), mode="bicubic", antialias=True).flatten(2).mT
    expected = torch.cat([original[:, :prefix_count], resized], 1)
    torch.testing.assert_close(backbone.copy_for_inference().network.pos_embed, expected)

    size = backbone.spec.size
    images = draw_noise_images(size)
    pixels = torch.tensor(images)
    reference.set_input_size(img_size=(size, size))
    tokens = reference.forward_features(normalize_pixels(images, reference))
    for encoder in (backbone, backbone.copy_for_inference()):
        torch.testing.assert_close(encoder(pixels), tokens[:, 0], atol=1e-4, rtol=0)
    backbone(pixels)[:, 0].sum().backward()
    assert backbone.network.pos_embed.grad.any()
    assert torch.equal(backbone.network.pos_embed, original)


@pytest.mark.parametrize(
    ("name", "uses_quick_gelu"),
    [
        ("vit_base_patch16_clip_224.openai", True),
        ("vit_base_patch16_clip_224.metaclip_400m", True),
        ("vit_base_patch16_clip_224.openai_ft_in1k", False),
        ("vit_base_patch16_clip_224", False),
    ],
)
def test_activation_matches_the_weights(name, uses_quick_gelu):
    _, options = _resolve_architecture(name)
    assert options == ({"act_layer": "quick_gelu"} if uses_quick_gelu else {})


@pytest.mark.parametrize(
    "name", ["vit_base_patch16_siglip_224", "vit_base_patch16_clip_224.openai"]
)
@torch.no_grad()
def test_format_1_keeps_its_pooling_and_activation(name, publish_model, tmp_path):
    """Format 1 skips SigLIP's attention pooling, and runs OpenAI's CLIP with GELU."""
    reference, encoder = publish_model(name)
    legacy_network = timm.create_model(name, **VIT_OPTIONS).eval()
    legacy_network.load_state_dict(reference.state_dict())
    encoder.save(tmp_path, "legacy")
    spec = json.loads((tmp_path / "legacy.json").read_text())
    legacy_spec = {key: spec[key] for key in ("size", "mean", "std", "interpolation", "tuned")}
    legacy_spec |= {"name": name, "options": VIT_OPTIONS}
    (tmp_path / "legacy.json").write_text(json.dumps(legacy_spec))
    images = draw_noise_images(224)
    tokens = legacy_network.forward_features(normalize_pixels(images, legacy_network))
    expected = tokens[:, 0] if "clip" in name else tokens.mean(1)
    actual = load_encoder(tmp_path, "legacy")(torch.tensor(images))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(actual, encoder(torch.tensor(images)), atol=1e-3)


@pytest.mark.parametrize(("crop_fraction", "white_fraction"), [(0, 1), (0.75, 0.4), (1, 0.3)])
def test_crop_retains_a_fraction_of_the_longer_side(weights, crop_fraction, white_fraction):
    encoder = TimmEncoder.from_pretrained("test_vit", weights)
    encoder.spec = replace(encoder.spec, least_kept=crop_fraction)
    image = np.zeros((100, 400, 3), np.uint8)
    image[:, 140:260] = 255
    assert encoder.preprocess(image).float().mean() / 255 == pytest.approx(white_fraction, abs=0.01)


@pytest.mark.parametrize("shape", [(1, 1), (4000, 1), (2, 3000)])
def test_preprocessing_handles_extreme_shapes(weights, shape):
    pixels = TimmEncoder.from_pretrained("test_vit", weights).preprocess(
        Image.new("RGB", shape, "red")
    )
    assert pixels.shape == (160, 160, 3)
    assert pixels.flatten(0, 1).unique(dim=0).tolist() == [[255, 0, 0]]


def test_timm_encoder_rejects_text(weights):
    with pytest.raises(GzslError, match="cannot read text"):
        TimmEncoder.from_pretrained("test_vit", weights).embed_text(["a cat"])


def test_stored_options_load_no_other_file(weights, tmp_path):
    encoder = TimmEncoder.from_pretrained("test_vit", weights)
    options = encoder.spec.options | {"checkpoint_path": "absent.pth", "pretrained": True}
    encoder.spec = replace(encoder.spec, options=options)
    encoder.save(tmp_path, "stored")
    torch.testing.assert_close(load_encoder(tmp_path, "stored").state_dict(), encoder.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"library": "other"}, "library='other'"), ({"depth": 3}, "key 'depth'")],
)
def test_unsupported_stored_spec_is_named(weights, tmp_path, changes, message):
    TimmEncoder.from_pretrained("test_vit", weights).save(tmp_path, "stored")
    spec_path = tmp_path / "stored.json"
    spec_path.write_text(json.dumps(json.loads(spec_path.read_text()) | changes))
    with pytest.raises(GzslError, match=f"{message}.*upgrade it"):
        load_encoder(tmp_path, "stored")


@pytest.mark.parametrize(
    ("name", "file_name", "message"),
    [
        ("deit_tiny_patch16_225", None, "did you mean 'deit_tiny_patch16_224"),
        ("local-dir:here", None, "timm does not know"),
        ("test_vit.nonsense", None, "backbone.name"),
        ("test_vit", "weights.pth", "must be a .safetensors"),
        ("test_vit", "absent.safetensors", "cannot load the weights"),
        ("deit_tiny_patch16_224", "tiny.safetensors", "cannot load the weights"),
    ],
)
def test_invalid_backbone_is_rejected(weights, name, file_name, message):
    with pytest.raises(GzslError, match=message):
        TimmEncoder.from_pretrained(name, file_name and weights.with_name(file_name))


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_first_missing_tensor_is_named(name, tmp_path):
    state = create_random_backbone(name, tmp_path).network.state_dict()
    missing_key = [key for key in state if key.endswith("bias")][2]
    weights_path = tmp_path / "incomplete.safetensors"
    save_file({key: tensor for key, tensor in state.items() if key != missing_key}, weights_path)
    with pytest.raises(GzslError, match=f"no tensor for '{missing_key}' and 0 more"):
        TimmEncoder.from_pretrained(name, weights_path)
    save_file({"unrelated": torch.ones(2)}, weights_path)
    with pytest.raises(GzslError, match=next(iter(state))):
        TimmEncoder.from_pretrained(name, weights_path)


def test_default_backbone_is_pinned(monkeypatch):
    def fail_download(*args, revision=None, **kwargs):
        raise ConnectionError(f"revision {revision}")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", fail_download)
    with pytest.raises(GzslError, match=r"revision [0-9a-f]{40}"):
        TimmEncoder.from_pretrained(load_params().backbone.name)


def test_failed_download_is_reported(monkeypatch):
    def fail_download(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", fail_download)
    with pytest.raises(GzslError, match="Hugging Face hub: no route"):
        TimmEncoder.from_pretrained("test_vit")

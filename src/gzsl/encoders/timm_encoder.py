"""Any timm model as an encoder."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.layers import PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gzsl.encoders.base import Encoder, EncoderSpec, build_without_weights
from gzsl.errors import GzslError, format_suggestion
from gzsl.io.hub import split_revision
from gzsl.runtime.device import fork_rng

# The options with which timm's families accept any input size. Most convolutional ones need none.
_DYNAMIC_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True},
    {"strict_img_size": False},
)
_FORBIDDEN_OPTION_PREFIXES = ("pretrained", "checkpoint_path", "cache_dir", "num_classes")
# Other families compute tensors that are not buffers, which the meta device would leave empty.
_META_DEVICE_FAMILIES = ("vision_transformer", "deit")


class TimmEncoder(Encoder):
    """A timm network without its classifier.

    With `spec.pooling='head'` the feature is the input of timm's classifier. With 'token' it is a
    ViT's class token, or the mean of the patch tokens if there is no class token.

    A ViT's position embeddings stay at the pretrained grid size and are resized in the forward
    pass (bicubic, antialiased), so lowering the resolution and raising it again is lossless.
    """

    @property
    def width(self) -> int:
        if self.spec.pooling == "head":
            return int(self.network.head_hidden_size)
        return int(self.network.num_features)

    @property
    def patch_size(self) -> int | None:
        embedding = getattr(self.network, "patch_embed", None)
        if self.spec.options.get("dynamic_img_size") and isinstance(embedding, PatchEmbed):
            return int(embedding.patch_size[0])
        return None

    def embed_images(self, images: Tensor) -> Tensor:
        network = self.network
        if self.spec.pooling == "head":
            unpooled = network.forward_features(images)
            features: Tensor = network.forward_head(unpooled, pre_logits=True)
            return features
        if network.has_class_token and type(network.blocks[-1]) is Block:
            return _compute_class_token(network, images)
        tokens: Tensor = network.forward_features(images).float()
        if network.has_class_token:
            return tokens[:, 0]
        return tokens[:, network.num_prefix_tokens :].mean(1)

    @torch.no_grad()
    def accepts_size(self, size: int) -> bool:
        """Return whether the network runs on square inputs of `size` pixels.

        Some networks require their training size, and others a multiple or a minimum.
        """
        try:
            self.with_size(size)(torch.zeros(1, size, size, 3))
        except AssertionError, RuntimeError, ValueError:
            return False
        return True

    def copy_for_inference(self) -> Self:
        """Return a copy for inference, with the position embeddings resized in advance."""
        encoder = super().copy_for_inference()
        if self.patch_size and isinstance(encoder.network, VisionTransformer):
            encoder.network.set_input_size(img_size=(self.spec.size, self.spec.size))
        return encoder.requires_grad_(False)

    @classmethod
    def from_weights(cls, spec: EncoderSpec, weights: dict[str, Tensor]) -> Self:
        """Build a stored encoder. Raise `GzslError` if timm does not have its architecture."""
        architecture = spec.architecture or spec.name.partition(".")[0]
        if not timm.is_model(architecture):
            raise GzslError(
                f"this model needs {architecture}, which your timm does not know: upgrade timm"
            )
        build_network = partial(_create_network, architecture, _sanitize_options(spec.options))
        if timm.models.is_model_in_modules(architecture, _META_DEVICE_FAMILIES):
            network = build_without_weights(build_network)
        else:
            network = build_network()
        network.load_state_dict(weights, assign=next(network.parameters()).is_meta)
        return cls(network, spec)

    @classmethod
    def from_pretrained(cls, name: str, weights: Path | None = None) -> Self:
        """Load a pretrained model, at the resolution at which it was trained.

        Args:
            name: A timm model name, or `hf-hub:owner/repository`.
            weights: A local safetensors file, or None to download from the Hugging Face hub.

        Raises:
            GzslError: If `name` is unknown, or the weights are unreadable or incomplete.
        """
        if weights is not None and weights.suffix.lower() != ".safetensors":
            raise GzslError(f"backbone.weights must be a .safetensors file, and {weights} is not")
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        architecture, options = _resolve_architecture(name)
        try:
            with _CopyRecorder() as recorder:
                config_overlay = _build_config_overlay(name, weights)
                network, options = _load_pretrained_network(name, options, config_overlay)
        except Exception as error:  # the hub client's errors share no base class
            raise GzslError(
                f"cannot load the weights of {name} from {weights or 'the Hugging Face hub'}: "
                f"{str(error)[:400]}\nCheck the connection, or set backbone.weights to a local "
                ".safetensors file of this model"
            ) from error
        if missing_keys := recorder.find_unloaded_keys(network):
            raise GzslError(
                f"{weights or 'the download'} has no tensor for {missing_keys[0]!r} and "
                f"{len(missing_keys) - 1} more of {name}, which would stay random: set "
                "backbone.weights to a file of this model, with timm's tensor names"
            )
        config = network.pretrained_cfg
        spec = EncoderSpec(
            name=name,
            size=config["input_size"][-1],
            mean=list(config["mean"]),
            std=list(config["std"]),
            interpolation=config["interpolation"],
            architecture=architecture,
            options=options,
            pooling="token" if _classifies_by_class_token(network) else "head",
        )
        return cls(network, spec)


class _CopyRecorder(TorchFunctionMode):
    """Records the targets of `Tensor.copy_`, because timm does not report missing weights."""

    def __init__(self) -> None:
        super().__init__()
        self._targets: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_:
            self._targets.add(args[0])
        return func(*args, **(kwargs or {}))

    def find_unloaded_keys(self, network: torch.nn.Module) -> list[str]:
        """Return the keys of the floating-point tensors that nothing was copied into."""
        return [
            key
            for key, tensor in network.state_dict(keep_vars=True).items()
            if tensor.is_floating_point() and tensor not in self._targets
        ]


def _build_config_overlay(name: str, weights: Path | None) -> dict[str, Any] | None:
    """Return a `pretrained_cfg_overlay` that selects `weights` or a pinned hub revision, if any."""
    if weights is not None:
        return {"file": str(weights), "custom_load": False, "source": None}
    if ":" in name:
        return None
    config = timm.models.get_pretrained_cfg(name)
    repository, revision = split_revision((config and config.hf_hub_id) or "")
    return {"hf_hub_id": f"{repository}@{revision}"} if revision else None


def _compute_class_token(vit: Any, images: Tensor) -> Tensor:
    """Return `vit.forward_features(images)[:, 0]`, running the last MLP on that token only."""
    tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(images)))
    tokens = vit.blocks[:-1](tokens)
    block = vit.blocks[-1]
    class_token = tokens[:, :1] + block.ls1(block.attn(block.norm1(tokens))[:, :1])
    class_token = class_token + block.ls2(block.mlp(block.norm2(class_token)))
    features: Tensor = vit.norm(class_token)[:, 0]
    return features


def _classifies_by_class_token(network: Any) -> bool:
    """Return whether the classifier, or a distilled DeiT's first one, receives the class token."""
    return (
        type(network).forward_features is VisionTransformer.forward_features
        and network.global_pool == "token"
        and isinstance(network.fc_norm, torch.nn.Identity)
    )


def _resolve_architecture(name: str) -> tuple[str, dict[str, Any]]:
    """Return the architecture of the model `name`, and the options that it was trained with."""
    scheme, _, repository = name.partition(":")
    options: dict[str, Any] = {}
    if scheme in ("hf-hub", "hf_hub"):
        try:
            hub_config, architecture, options = timm.models.load_model_config_from_hf(repository)
        except Exception as error:  # the hub client's errors share no base class
            raise GzslError(
                f"backbone.name is {name!r}, which has no readable timm config.json on the "
                f"Hugging Face hub: {str(error)[:400]}"
            ) from error
        tagged_name = f"{architecture}.{hub_config.get('tag')}"
        is_registered = tagged_name in timm.list_pretrained()
        config = timm.models.get_pretrained_cfg(tagged_name) if is_registered else None
    elif repository or not timm.is_model(name):
        suggestion = format_suggestion(name, timm.list_pretrained())
        raise GzslError(f"backbone.name is {name!r}, which timm does not know{suggestion}")
    else:
        architecture = name.partition(".")[0]
        try:
            config = timm.models.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise GzslError(f"backbone.name is {name!r}: {error}") from error
    # timm builds OpenAI's CLIP and related models with GELU. Only their notes mention QuickGELU.
    notes = " ".join(getattr(config, "notes", None) or ())
    if "quickgelu" in notes.lower() and "quickgelu" not in architecture:
        options = {"act_layer": "quick_gelu"} | options
    return architecture, _sanitize_options(options)


def _sanitize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options with which an untrusted file could make timm load or unpickle another."""
    return {
        key: value
        for key, value in options.items()
        if not key.startswith(_FORBIDDEN_OPTION_PREFIXES)
    }


def _load_pretrained_network(
    name: str, options: dict[str, Any], config_overlay: dict[str, Any] | None
) -> tuple[Any, dict[str, Any]]:
    """Return the network, with dynamic input size if its family has it, and the options used."""
    load_options = {"pretrained": True, "pretrained_cfg_overlay": config_overlay}
    for size_option in _DYNAMIC_SIZE_OPTIONS:
        dynamic_options = options | size_option
        with suppress(TypeError):  # this family has no such option
            return _create_network(name, dynamic_options | load_options), dynamic_options
    return _create_network(name, options | load_options), options


def _create_network(name: str, options: dict[str, Any]) -> Any:
    with fork_rng():
        return timm.create_model(name, num_classes=0, **options).eval()

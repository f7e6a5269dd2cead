"""Serialization of a model to a directory of JSON and safetensors files."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from safetensors.torch import load
from torch import Tensor

from gzsl.classifiers.linear import LinearHead
from gzsl.datasets.backbone_files import BACKBONE, get_encoder_file_names
from gzsl.datasets.schema import ZERO_SHOT, Classes
from gzsl.datasets.sentences import read_sentences, write_sentences
from gzsl.ensemble.members import EncoderMember
from gzsl.hybrid.serialization import build_hybrid, read_hybrid, save_hybrid
from gzsl.inference.class_state import ClassState, EditState, PrototypeUpdater, Template
from gzsl.inference.ood import ExemplarStore
from gzsl.inference.predictor import Predictor
from gzsl.io.atomic import recover_directory
from gzsl.io.files import atomic_directory, read_json, require_empty_directory, write_json
from gzsl.model.finiteness import require_finite_model
from gzsl.model.manifest import Manifest, read_manifest, require_model_directory, write_manifest
from gzsl.model.migrations import migrate_hybrid_from_format_1

_CLASSES_FILE = "classes.json"
_TEXT_FILE = "text.safetensors"
_SENTENCES_FILE = "sentences.safetensors"
_EXEMPLARS_FILE = "memory.safetensors"
_TEMPLATE_FILE = "template.safetensors"
_STATE_FILE = "state.safetensors"
_TRAINED_PREFIX = "trained-"  # of an edited model's class files from training time


def require_output_directory(directory: Path, overwrite: bool) -> None:
    """Raise `GzslError` unless `directory` is absent, empty, or with `overwrite` only a model."""
    recover_directory(directory)
    if overwrite and directory.is_dir() and any(directory.iterdir()):
        require_model_directory(directory)
    else:
        require_empty_directory(directory)


def write_model(model: Predictor, directory: Path, overwrite: bool) -> None:
    """Write `model` to `directory` atomically.

    Raise `GzslError` if `require_output_directory` fails or the model has non-finite values.
    """
    require_output_directory(directory, overwrite)
    require_finite_model(model)
    with atomic_directory(directory, overwrite) as temp_directory:
        for files in model.encoders.values():
            for path in files.verify():
                shutil.copyfile(path, temp_directory / path.name)
        for name, member in model.experts.items():
            hybrid_file, head_file = _get_member_file_names(name)
            save_hybrid(member.hybrid, temp_directory / hybrid_file)
            member.head.save(temp_directory / head_file)
        _write_classes(model.classes, temp_directory)
        if model.sentences:
            write_sentences(temp_directory / _SENTENCES_FILE, model.sentences)
        if model.memory is not None:
            _write_tensors(model.memory, temp_directory / _EXEMPLARS_FILE)
        if model.edited is not None:
            updater, state = model.edited
            _write_classes(updater.trained, temp_directory, _TRAINED_PREFIX)
            _write_tensors(updater.template, temp_directory / _TEMPLATE_FILE)
            _write_tensors(state, temp_directory / _STATE_FILE)
        manifest = Manifest(
            encoders=list(model.encoders),
            experts={name: member.fitting for name, member in model.experts.items()},
            joint=model.joint,
            edits=list(model.edits),
        )
        write_manifest(temp_directory, manifest)


def read_model(directory: Path) -> dict[str, Any]:
    """Return the stored fields of the model in `directory`, as keyword arguments of `Predictor`.

    Raise `GzslError` if a file is missing or damaged, or the format is too new.
    """
    manifest = read_manifest(directory)

    def get_verified_path(name: str) -> Path:
        return manifest.get_files(directory, [name]).verify()[0]

    def read_tensors(name: str) -> dict[str, Tensor]:
        return load(get_verified_path(name).read_bytes())

    members = {}
    for name, config in manifest.experts.items():
        hybrid_path, head_path = map(get_verified_path, _get_member_file_names(name))
        stored_hybrid = read_hybrid(hybrid_path)
        if manifest.format_version == 1:
            stored_hybrid = migrate_hybrid_from_format_1(stored_hybrid)
        hybrid = build_hybrid(*stored_hybrid)
        members[name] = EncoderMember(hybrid, LinearHead.load(head_path), config)
    encoders = {
        name: manifest.get_files(directory, get_encoder_file_names(name))
        for name in manifest.encoders
    }
    model_fields = {
        "classes": _read_classes(get_verified_path),
        "experts": members,
        "joint": manifest.joint,
        "encoders": encoders,
        "edits": tuple(manifest.edits),
    }
    if _SENTENCES_FILE in manifest.sha256:
        model_fields["sentences"] = read_sentences(get_verified_path(_SENTENCES_FILE))
    if _EXEMPLARS_FILE in manifest.sha256:
        model_fields["memory"] = ExemplarStore(**read_tensors(_EXEMPLARS_FILE))
    if _STATE_FILE in manifest.sha256:
        trained_classes = _read_classes(get_verified_path, _TRAINED_PREFIX)
        template = Template(**read_tensors(_TEMPLATE_FILE))
        updater = PrototypeUpdater(trained_classes, members, manifest.joint, template)
        model_fields["edited"] = EditState(updater, ClassState(**read_tensors(_STATE_FILE)))
    return model_fields


def _get_member_file_names(encoder_name: str) -> tuple[str, str]:
    """Return the file names of an encoder's hybrid and head."""
    prefix = "" if encoder_name == BACKBONE else f"{encoder_name}-"
    return f"{prefix}hybrid.safetensors", f"{prefix}head.safetensors"


def _write_tensors(record: ExemplarStore | Template | ClassState, path: Path) -> None:
    save_file({name: tensor.contiguous().numpy() for name, tensor in vars(record).items()}, path)


def _read_classes(get_path: Callable[[str], Path], prefix: str = "") -> Classes:
    table = read_json(get_path(prefix + _CLASSES_FILE))
    text_embeddings = load_file(get_path(prefix + _TEXT_FILE)) if "language" in table else {}
    return Classes(
        name=np.array(table["name"], dtype=object),
        unseen=np.array(table["unseen"]),
        withheld=np.array(table["withheld"]),
        descriptor=np.array(table["descriptor"], np.float32),
        recipe=table["recipe"],
        text=text_embeddings,
        language=table.get("language"),
    )


def _write_classes(classes: Classes, directory: Path, prefix: str = "") -> None:
    columns = ("name", "unseen", "withheld", "descriptor")
    table = {name: getattr(classes, name).tolist() for name in columns} | {"recipe": classes.recipe}
    if classes.language is not None:
        table["language"] = classes.language
        text_embeddings = {
            source: embeddings for source, embeddings in classes.text.items() if source != ZERO_SHOT
        }
        save_file(text_embeddings, directory / (prefix + _TEXT_FILE))
    write_json(directory / (prefix + _CLASSES_FILE), table, indent=None)

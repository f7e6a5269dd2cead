"""Class descriptions given after training: reading their rows, and fitting their weights."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gzsl.classifiers.linear import LinearHead
from gzsl.classifiers.task import Task
from gzsl.datasets.class_table.class_names import read_class_names
from gzsl.datasets.class_table.class_text import convert_names_to_words, read_class_texts
from gzsl.datasets.class_table.columns import CLASS_HEADERS, find_roles
from gzsl.datasets.class_table.descriptors import Recipe
from gzsl.datasets.class_table.name_lookup import find_class
from gzsl.datasets.class_table.summary_rows import report_summary_rows
from gzsl.datasets.schema import Classes, ClassText
from gzsl.datasets.sentences import Sentences
from gzsl.datasets.tabular.table import Table, convert_records_to_table, read_table
from gzsl.ensemble.heads import refit_head
from gzsl.ensemble.members import EncoderMember
from gzsl.hybrid.synthesis import synthesize_features
from gzsl.incremental.erasure import find_erased_classes
from gzsl.inference.class_state import ClassState, PrototypeUpdater
from gzsl.inference.predictor import Predictor
from gzsl.log import logger

Rows = str | os.PathLike[str] | Sequence[Mapping[str, Any]]


def read_class_rows(model: Predictor, rows: Rows, redescribe: bool) -> tuple[Classes, Sentences]:
    """Encode `rows`, a table file or its records, as unseen classes with sentence embeddings.

    With `redescribe`, each row must name a class of `model`, which keeps any attributes, prompt
    name or sentences that the table omits. Without it, no row may name one. Raise `GzslError` if
    that does not hold or a value is invalid.
    """
    classes = model.classes
    recipe = Recipe(**classes.recipe)
    table = _read_rows(rows, recipe)
    column_types = {name: kind for name, kind in recipe.readings.items() if name in table.columns}
    roles = find_roles(table, column_types)
    report_summary_rows(table, classes.name)
    reserved_names = () if redescribe else classes.name
    names = np.array(read_class_names(table, known=reserved_names), dtype=object)
    class_texts = read_class_texts(table, roles.display_name, roles.descriptions, classes.name)
    descriptors = recipe.encode(table, roles, bool(classes.text)).astype(np.float32)
    if redescribe:
        names[:] = [find_class(name, classes.name) for name in names]
        if not any(column.name in table.columns for column in recipe.columns):
            attributes = slice(len(recipe.attributes))
            descriptors[:, attributes] = classes.descriptor[classes.index(names), attributes]
        default_names = convert_names_to_words(table.keys, classes.name)
        class_texts = [
            _fill_class_text(model, name, default_name, text)
            for name, default_name, text in zip(names, default_names, class_texts, strict=True)
        ]
    text_embeddings, sentences = model.embed_class_texts(names, class_texts)
    prompt_names = {name: text.name for name, text in zip(names, class_texts, strict=True)}
    language = classes.language and classes.language | {"words": model.prompt_names | prompt_names}
    unseen = np.ones(len(names), bool)
    withheld = np.zeros(len(names), bool)
    new_classes = Classes(
        names, unseen, withheld, descriptors, classes.recipe, text_embeddings, language
    )
    return new_classes, sentences


def _fill_class_text(model: Predictor, name: str, default_name: str, text: ClassText) -> ClassText:
    """Return `text` with the current prompt name and sentences of class `name` where it has none.

    `default_name` is the prompt name of a row that specifies none.
    """
    prompt_name = text.name
    if prompt_name == default_name:
        prompt_name = model.prompt_names.get(name, prompt_name)
    return ClassText(prompt_name, text.sentences or list(model.sentences.get(name, ())))


def _read_rows(rows: Rows, recipe: Recipe) -> Table:
    # If 'class' is an attribute column, the class names are under the training table's header.
    attribute_headers = [column.name for column in recipe.columns]
    candidate_headers = ("class", recipe.key, *CLASS_HEADERS)
    key_headers = [header for header in candidate_headers if header not in attribute_headers]
    if isinstance(rows, str | os.PathLike):
        return read_table(Path(rows), key_headers)
    return convert_records_to_table(rows, key_headers)


def fit_described_state(updater: PrototypeUpdater, new_classes: Classes) -> ClassState:
    """Return the state of the unseen `new_classes`, fitted together with the trained classes."""
    concatenated = updater.trained.concatenate(new_classes)
    order = np.argsort(concatenated.name, kind="stable")
    sorted_classes = concatenated.select_rows(order)
    sorted_indices = torch.from_numpy(np.argsort(order))
    trained_indices, new_indices = sorted_indices.split(
        [len(updater.trained.name), len(new_classes.name)]
    )
    heads = {
        name: _extend_head(member, sorted_classes, trained_indices)
        for name, member in updater.members.items()
    }
    return updater.build_state(heads, sorted_classes).select_rows(new_indices)


def _extend_head(
    member: EncoderMember, classes: Classes, trained_indices: torch.Tensor
) -> LinearHead:
    """Return a head for `classes` whose rows `trained_indices` are those of `member.head`.

    The other rows come from a softmax that is trained as in the pipeline, with generated features
    in place of the training images (generative replay).
    """
    hybrid = member.hybrid
    config = member.fitting
    if hybrid.generator is None and (generator_name := hybrid.architecture.generator):
        logger.warning(
            f"the generator {generator_name!r} is not installed, so the Gaussian model stands in "
            "for it"
        )
    descriptors = torch.tensor(classes.stack_descriptors())
    unseen = torch.tensor(classes.unseen)
    retained = ~find_erased_classes(hybrid.gaussian, unseen)
    synthetic = synthesize_features(
        hybrid, descriptors, unseen, config.synthesize, config.seed, retained
    )
    no_indices = torch.empty(0, dtype=torch.long)
    task = Task(torch.empty(0, hybrid.width), no_indices, no_indices, descriptors, unseen)
    head = refit_head(hybrid, task, synthetic, config)
    head.weight[trained_indices] = member.head.weight
    head.bias[trained_indices] = member.head.bias
    return head

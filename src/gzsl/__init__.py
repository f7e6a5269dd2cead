"""Generalized zero-shot image classification."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gzsl.model.model import Model


def load(folder: str | os.PathLike[str]) -> Model:
    """Load the model directory `folder`, such as `models/gzsl`.

    Raise `GzslError` if a file is missing or damaged, or the format is too new.
    """
    from gzsl.model.model import Model  # deferred, since importing torch takes seconds

    return Model.load(folder)

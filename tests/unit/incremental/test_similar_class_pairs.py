"""Detection of similar classes among those without images."""

import numpy as np
from support import train_toy_model

from gzsl.incremental.edit_impact import find_similar_classes


def test_similar_classes_are_paired_once():
    model = train_toy_model()[0]
    model.head.weight[29] = model.head.weight[25]
    first_pair, *other_pairs = find_similar_classes(model, model.classes.unseen)
    assert first_pair == ("25", "29")
    assert first_pair[::-1] not in other_pairs
    assert find_similar_classes(model, np.arange(30) == 29) == []

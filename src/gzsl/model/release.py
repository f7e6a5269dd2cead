"""The class table of the released model, which is also trained on the held-out test images."""

from dataclasses import replace

from gzsl.datasets.schema import TEST, Classes, Images


def get_released_classes(classes: Classes, images: Images) -> Classes:
    """Return `classes` in which every class with a non-test row in `images` is seen.

    A class that changes from unseen to seen is marked as withheld, since fine-tuning excluded it.
    """
    unseen = ~classes.get_presence_mask(images.label[images.split != TEST])
    newly_seen = classes.unseen & ~unseen
    return replace(classes, unseen=unseen, withheld=classes.withheld | newly_seen)

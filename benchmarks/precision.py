"""Compare a finished run's test H in the automatic precision and in fp32.

Usage: python -m benchmarks.precision PROJECT
"""

import sys
from contextlib import chdir

import torch
from torch.nn.functional import cosine_similarity

from gzsl.config.params import load_params
from gzsl.datasets.schema import TEST, Images
from gzsl.metrics.accuracy import compute_metrics
from gzsl.model.model import Model
from gzsl.pipeline.base import paths


def main() -> None:
    images = Images.read(paths.IMAGES)
    is_test = images.split == TEST
    features_by_precision = {}
    for precision in ("auto", "fp32"):
        params = load_params(changes={"runtime.precision": precision})
        model = Model.load(paths.EVALUATED, params.runtime)
        features = model.features(images.files(is_test))
        labels = torch.from_numpy(model.classes.index(images.label[is_test]))
        margins = model.head.margins(model.embed_features(features), labels)
        print(precision, "H", round(compute_metrics(margins)["H"] or 0, 2))
        features_by_precision[precision] = torch.from_numpy(features)
    cosines = cosine_similarity(features_by_precision["auto"], features_by_precision["fp32"])
    print(f"mean cosine of the features {cosines.mean():.5f}")


if __name__ == "__main__":
    with chdir(sys.argv[1]):
        main()

"""The values of `hybrid.method`, which differ in their loss terms and embedding space."""

from dataclasses import dataclass

from gzsl.config.hybrid import HybridSettings
from gzsl.hybrid.models import Architecture, Space
from gzsl.hybrid.plugins import load_plugin
from gzsl.hybrid.terms.adversarial import AdversarialValue
from gzsl.hybrid.terms.base import Term
from gzsl.hybrid.terms.contrastive import ClassContrast, InstanceContrast
from gzsl.hybrid.terms.ranking import RealRanking, SyntheticRanking


@dataclass(frozen=True)
class Method:
    """The names of a method's loss terms, and the space in which its classifier works."""

    terms: tuple[str, ...]
    space: Space
    has_generator: bool = True  # if not, no softmax is trained: descriptors are the class weights


METHODS = {
    "embedding": Method(("L_real",), "descriptor", has_generator=False),
    "generation": Method(("V",), "feature"),
    "basic": Method(("V", "L_real", "L_synth"), "descriptor"),
    "contrastive": Method(("V", "L_instance", "L_class"), "learned"),
}


def get_weighted_terms(settings: HybridSettings) -> dict[str, tuple[type[Term], float]]:
    """Return the class and weight of each term by name, omitting terms of weight 0.

    The method's terms come first, and then the plugins of `settings.terms`. Raise `GzslError` if a
    plugin cannot be loaded.
    """
    built_in: dict[str, tuple[type[Term], float]] = {
        "V": (AdversarialValue, 0.0 if settings.adversary == "none" else 1.0),
        "L_real": (RealRanking, 1.0),
        "L_synth": (SyntheticRanking, 1.0),
        "L_instance": (InstanceContrast, settings.instance_weight),
        "L_class": (ClassContrast, settings.class_weight),
    }
    terms = {name: built_in[name] for name in METHODS[settings.method].terms}
    for name, weight in settings.terms.items():
        terms[name] = (load_plugin("terms", name, "Loss"), weight)
    return {name: (term_class, weight) for name, (term_class, weight) in terms.items() if weight}


def build_architecture(settings: HybridSettings) -> Architecture:
    """Return the part of `settings` that is stored with a model to rebuild its networks."""
    method = METHODS[settings.method]
    return Architecture(
        anchor=settings.anchor,
        space=method.space,
        generator=settings.generator_file if method.has_generator else None,
        hidden=settings.hidden,
        embedding_size=settings.embedding_size,
    )

"""Loading of a loss term or a generator by its module name."""

from importlib import import_module
from typing import Any

from gzsl.errors import GzslError


def load_plugin(package: str, module_name: str, class_name: str) -> Any:
    """Return the class `class_name` of the module `gzsl.hybrid.<package>.<module_name>`.

    Raise `GzslError` if the module cannot be imported or does not define the class.
    """
    path = f"src/gzsl/hybrid/{package}/{module_name}.py"
    try:
        module = import_module(f"gzsl.hybrid.{package}.{module_name}")
    except ImportError as error:
        raise GzslError(
            f"cannot import {path}: {error}. Check that the file exists, "
            "and that the packages it imports are installed"
        ) from error
    if not hasattr(module, class_name):
        raise GzslError(f"{path} must define a class called {class_name}")
    return getattr(module, class_name)

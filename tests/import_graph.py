"""The import graph of the project's modules, whose nodes are paths relative to the repository."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# These modules affect no result, so no stage depends on them or on what they import.
IGNORED_FILES = (
    "src/gzsl/__init__.py",
    "src/gzsl/config/params.py",  # gathers the sections, each of which is a dependency by itself
    "src/gzsl/config/runtime.py",
    "src/gzsl/log.py",
    "stages/__init__.py",
    "stages/running.py",
)
# The function-level imports of these modules affect no stage's result. Those of the model serve
# only prediction from image files and editing; those of the context, only launching and resuming.
FILES_WITH_IGNORED_LAZY_IMPORTS = (
    "src/gzsl/inference/predictor.py",
    "src/gzsl/model/model.py",
    "src/gzsl/pipeline/base/context.py",
)


@cache
def parse_module(file):
    return ast.parse((ROOT / file).read_text("utf-8"))


def find_module_file(module_name):
    """Return the project file that defines `module_name`, or None."""
    stem = ("src/" if module_name.startswith("gzsl") else "") + module_name.replace(".", "/")
    candidates = (f"{stem}.py", f"{stem}/__init__.py")
    return next((file for file in candidates if (ROOT / file).is_file()), None)


def list_imports(file, include_nested=True):
    """Return the project files that `file` imports.

    `include_nested` adds the imports inside functions and `if TYPE_CHECKING` blocks.
    """
    tree = parse_module(file)
    imported_files = set()
    for node in ast.walk(tree) if include_nested else tree.body:
        if isinstance(node, ast.Import):
            imported_files |= {find_module_file(alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            imported_files |= {
                find_module_file(f"{node.module}.{alias.name}") or find_module_file(node.module)
                for alias in node.names
            }
    return sorted(imported_files - {None})


def collect_used_files(file, found):
    """Add `file` and its transitive imports to the set `found`, and return that set."""
    if file not in found and file not in IGNORED_FILES:
        found.add(file)
        for imported_file in list_imports(file, file not in FILES_WITH_IGNORED_LAZY_IMPORTS):
            collect_used_files(imported_file, found)
    return found

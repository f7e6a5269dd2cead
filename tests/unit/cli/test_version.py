"""The `--version` option."""

import tomllib

import pytest
from support import ROOT

from gzsl.cli import main


def test_version_is_printed_without_a_subcommand(capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    with pytest.raises(SystemExit) as raised:
        main(["--version"])
    assert raised.value.code == 0
    assert capsys.readouterr().out == f"gzsl {project['version']}\n"

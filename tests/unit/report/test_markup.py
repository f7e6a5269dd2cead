"""Escaping of user-supplied text."""

from gzsl.report.markup import escape_latex, escape_markdown


def test_markdown_metacharacters_are_escaped():
    assert escape_markdown("<b>|a_\n[x]") == r"\<b\>\|a\_ \[x\]"


def test_latex_metacharacters_are_escaped():
    assert escape_latex(r"\input{a}_%") == r"\textbackslash{}input\{a\}\_\%"

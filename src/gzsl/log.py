"""The `gzsl` logger, which writes progress and warnings to standard error."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each record, so that it follows redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


logger = logging.getLogger("gzsl")
logger.setLevel(logging.INFO)
logger.addHandler(_StderrHandler())
logger.propagate = False

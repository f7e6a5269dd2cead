"""Process-wide settings that a command or a stage applies before it imports torch."""

import atexit
import gc
import logging
import os
import sys
import threading
import time
from types import TracebackType

from PIL import Image

from gzsl.io.limits import MAX_PIXELS
from gzsl.log import logger

_GC_THRESHOLD = 200_000  # allocations between collections of the youngest generation
_PARENT_POLL_SECONDS = 0.2


def set_up_process() -> None:
    """Configure Pillow's pixel limit, garbage collection, Ctrl-C handling and the triton import.

    These settings are global, so only entry points call this function.
    """
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    # torch and timm allocate many objects, which the garbage collector would traverse
    # repeatedly during the import, and once more at exit.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    sys.excepthook = _handle_uncaught_exception
    if _TritonBlocker not in sys.meta_path:
        sys.meta_path.insert(0, _TritonBlocker)


class _TritonBlocker:
    """An import hook that makes triton appear uninstalled on a machine without a CUDA device.

    torchvision and torch's optimizers import `torch._dynamo`, which imports triton if it can.
    The hook acts just before that, when torch is loaded and can count the devices.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "torch._dynamo" and not sys.modules["torch"].cuda.device_count():
            sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
            # This logger warns on import if a CUDA build of torch has no triton.
            logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)


def _skip_final_collection() -> None:
    """Freeze all objects, unless triton is loaded: it reports uncollected objects as leaks."""
    if sys.modules.get("triton") is None:
        gc.freeze()


def exit_with_parent(parent_pid: int) -> None:
    """Start a daemon thread that terminates this process when the process `parent_pid` ends.

    A killed parent cannot stop its workers, which would keep their memory and devices allocated.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def _handle_uncaught_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Log one line for `KeyboardInterrupt`, and print the traceback of any other exception."""
    if error_type is KeyboardInterrupt:
        logger.info("interrupted")
    else:
        sys.__excepthook__(error_type, error, traceback)

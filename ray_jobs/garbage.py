"""Python's garbage collector, set for a process that satdet owns."""

import atexit
import gc


def collect_less() -> None:
    """Torch's modules hold very many objects, which never become garbage.

    At the defaults, a fifth of importing them goes to looking for some, and so does a second at exit.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

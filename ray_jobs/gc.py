"""Python's garbage collector, set for a process that satdet owns."""

import gc


def raise_gc_threshold() -> None:
    """Torch's modules hold very many objects, which never become garbage.

    At the defaults, a fifth of importing them goes to looking for some. `gc.freeze` would save
    more, but triton's bindings then report the frozen objects as leaks at exit.
    """
    gc.set_threshold(100_000)

"""The cores that this process may use, and work that threads do a little before it is needed."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path


def local_cores() -> int:
    """Those that the process may run on, or fewer if its container has a CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.floor(min([allowed, *cpu_quotas()])), 1)


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The limits, in cores, of this process's control groups and of those above them."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no limit here
                quota, period = " ".join((mount / controllers / folder / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def ahead[Made](makers: Iterable[Callable[[], Made]], threads: int) -> Iterator[Made]:
    """The makers' results in order. With no threads, each is made when it is asked for."""
    if not threads:
        yield from (make() for make in makers)
        return
    pending: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for make in makers:
            pending.append(pool.submit(make))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

"""Work that threads do a little before it is needed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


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

"""A parallel `map` that keeps the order, and reads only a few items ahead."""

from __future__ import annotations

import collections
import contextvars
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_order(
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int
) -> Iterator[R]:
    """At most `ahead` items are taken whose results have not been handed on.

    As with `map`, items are read on the caller's thread, and an error comes after the results
    before it. `Executor.map` would read all items first, and they may never end.
    """
    pending: collections.deque[Future[R]] = collections.deque()
    pool, source = ThreadPoolExecutor(threads, "tvm_cudnn_int8"), iter(items)
    try:
        while True:
            try:
                item = next(source)
            except Exception as error:
                yield from (future.result() for future in pending)
                if isinstance(error, StopIteration):
                    return
                raise
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            while pending and (len(pending) >= ahead or pending[0].done()):
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

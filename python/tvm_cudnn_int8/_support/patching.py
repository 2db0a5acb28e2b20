"""For the places where TVM has no hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with the decorated function, whose first argument is the original."""
    stock = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(stock)
        def wrapped(*arguments: Any, **named: Any) -> Any:
            return wrapper(stock, *arguments, **named)

        setattr(owner, name, wrapped)

    return replace

"""How an op says that the engine cannot take a node."""

from __future__ import annotations

from ..._reasons import Cause, Reason


class Decline(Exception):
    """Says why a node is left to TVM. By default, the engine has the op, but not in this form."""

    def __init__(self, text: str, cause: Cause = Cause.FORM) -> None:
        super().__init__(text)
        self.reason = Reason(text, cause)

"""Processes that each warm one contestant, and then stay to take turns at being timed.

NVRTC and torch.compile scale over processes and not over threads. It also keeps the copies of
LLVM in TVM, Triton and TensorFlow apart, and one model's crash from the others.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any


class WorkerError(Exception):
    pass


def _serve(pipe: Connection, maker: str, arguments: tuple, environment: dict[str, str]) -> None:
    os.setpgrp()  # so that stopping it stops its compilers too
    os.environ.update(environment)
    try:
        module, _, name = maker.partition(".")
        made = getattr(importlib.import_module(f".{module}", __package__), name)(*arguments)
        pipe.send((None, getattr(made, "facts", None)))
        while True:
            request = pipe.recv()
            pipe.send((None, made.conclude() if request is None else made.milliseconds(request)))
    except (EOFError, BrokenPipeError):
        pass  # the parent has gone
    except Exception as error:
        traceback.print_exc()
        pipe.send((f"{type(error).__name__}: {error}", None))


class Worker:
    """Calls `maker`, which is "module.name" within this package, in a new process."""

    def __init__(self, maker: str, *arguments: Any, **environment: str):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, maker, arguments, environment))
        self._process.start()
        theirs.close()

    def answer(self, seconds: float) -> Any:
        try:
            ready = self._pipe.poll(max(0, seconds))
            error, value = self._pipe.recv() if ready else ("it ran out of time", None)
        except (EOFError, OSError):
            error, value = "its process died", None
        if error:
            self.stop()
            raise WorkerError(error)
        return value

    def _ask(self, request: int | None) -> Any:
        with contextlib.suppress(OSError):
            self._pipe.send(request)
        return self.answer(20)

    def milliseconds(self, count: int) -> float:
        """For one of `count` calls that follow each other without a wait."""
        return self._ask(count)

    def conclude(self) -> dict:
        """Checks the results of the timed calls, and gives what else there is to note."""
        return self._ask(None)

    def stop(self) -> None:
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

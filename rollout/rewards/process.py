"""The parent's side of one scorer process."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import takewhile
from typing import Any

from dataflow.guarded import GuardedProcess
from rollout.rewards import child
from rollout.rewards.child import Request
from rollout.rewards.functions import Setup

_POLL = 0.02
_MAIN = """
import sys
connection, stack_file, *sys.path = sys.argv[1:]
del sys.argv[1:]
from rollout.rewards.child import main
main(int(connection), int(stack_file))
"""


class ScorerProcess:
    """Owns one scorer process, and the socket to it."""

    def __init__(self, setup: Setup, async_only: bool) -> None:
        self._socket, theirs = socket.socketpair()
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115 (`end` closes it)
        descriptors = [theirs.fileno(), self._stack_file.fileno()]
        with theirs:
            self.process = GuardedProcess(
                [sys.executable, "-u", "-X", "faulthandler", "-c", _MAIN, *map(str, [*descriptors, *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            )
        self._socket.settimeout(_POLL)
        self._outbox, self._inbox = bytearray(pickle.dumps((setup, async_only))), b""

    def exchange(self, requests: list[Request]) -> list[list[Any]]:
        """Send `requests` and return the messages that come within a moment. Raises EOFError if the process died."""
        if requests:
            self._outbox += pickle.dumps(requests)
        with suppress(TimeoutError, ConnectionError):
            while self._outbox:
                del self._outbox[: self._socket.send(self._outbox)]
        try:
            received = self._socket.recv(1 << 16)
        except TimeoutError:
            return []
        except ConnectionError:
            received = b""
        if not received:
            status = self.end(grace=1)
            raise EOFError(signal.strsignal(-status) if status < 0 else f"exit status {status}")
        *lines, self._inbox = (self._inbox + received).split(b"\n")
        return [json.loads(line) for line in lines]

    def stop(self) -> str:
        """Stop a stuck process, even in native code. Returns where its function was, as in a traceback."""
        self.process.send_signal(child.STOP)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self._stack_file.seek(0)
        innermost_first = self._stack_file.read().decode(errors="replace").splitlines(keepends=True)[1:]
        return "".join(reversed(list(takewhile(lambda frame: child.__file__ not in frame, innermost_first))))

    def end(self, grace: float) -> int:
        """Hang up, give the process `grace` seconds to exit, and kill what is left of its group."""
        self._socket.close()
        self._stack_file.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        return self.process.end()

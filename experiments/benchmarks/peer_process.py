"""Time a peer in another Python environment, on this process's data.

Some peers have no build for the latest Python, or require an older NumPy or pandas. They run in one
worker process, which executes this file as a script. The worker receives the data before timing
starts, times the peer, and sends back a `Timing`.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from timing import Timing, measure_calls

_DEFAULT_PYTHON = Path(__file__).resolve().parents[2] / ".venv-peers" / "bin" / "python"


class IsolatedPeer:
    """An implementation that runs in the worker process.

    Args:
        prepare: A function from `isolated_peers.py`. It is not timed, and returns the function
            to time.
        arguments: The arguments of `prepare`: NumPy arrays and built-in types only, because data
            frames do not unpickle in an older pandas.
    """

    def __init__(self, prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> None:
        self.prepare = prepare
        self.arguments = arguments

    def measure_calls(self, budget_seconds: float) -> Timing:
        """Run `timing.measure_calls` in the worker process.

        Raises:
            ModuleNotFoundError: If the peer is not installed in the worker's environment.
            RuntimeError: If the worker exits without a reply.
        """
        worker = _start_worker()
        _send_message(worker.stdin, (self.prepare, self.arguments, budget_seconds))
        try:
            reply = pickle.load(worker.stdout)
        except EOFError:
            raise RuntimeError(
                f"the peers' process exited with status {worker.wait()} in {self.prepare.__name__}"
            ) from None
        if isinstance(reply, ModuleNotFoundError):
            raise reply
        return reply


def _find_peer_python() -> str:
    """Return `JAXML_PEER_PYTHON`, else the Python that `make bench` sets up, else this one."""
    default = str(_DEFAULT_PYTHON) if _DEFAULT_PYTHON.exists() else sys.executable
    return os.environ.get("JAXML_PEER_PYTHON", default)


@functools.cache
def _start_worker() -> subprocess.Popen:
    command = [_find_peer_python(), __file__]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # `communicate` closes the worker's stdin, which ends its request loop, and waits for its exit.
    atexit.register(worker.communicate)
    return worker


def _send_message(stream: IO[bytes], message: Any) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def _handle_request(
    prepare: Callable[..., Callable[[], Any]], arguments: tuple[Any, ...], budget_seconds: float
) -> Timing | ModuleNotFoundError:
    try:
        with warnings.catch_warnings(action="ignore"):
            return measure_calls(prepare(*arguments), budget_seconds)
    except ModuleNotFoundError as error:
        return error


def _serve_requests() -> None:
    # Redirect stdout to stderr, so that a peer's output cannot corrupt a reply.
    reply_stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):
        _send_message(reply_stream, _handle_request(*pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    _serve_requests()

"""A fair lock, and signal handling that interrupts work only where its state is consistent."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NoReturn

# Launchers such as `timeout` deliver a signal twice, so an immediate repeat does not force an exit.
_FORCE_EXIT_DELAY_SECONDS = 1.0
_DEFERRED_SIGNALS = [
    signal_number
    for signal_number in signal.Signals
    if signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
]


class FairRLock:
    """A reentrant lock that a thread cannot reacquire ahead of a waiting thread.

    Reentrancy lets a signal handler save a learner during a prediction. A copy is a new, unlocked lock.
    """

    def __init__(self) -> None:
        self._queue_lock = threading.RLock()
        self._lock = threading.RLock()
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return FairRLock, ()

    @property
    def depth(self) -> int:
        """The recursion depth of the calling thread; 0 if it does not hold the lock."""
        return getattr(self._thread_state, "depth", 0)

    def __enter__(self) -> None:
        if self.depth:
            self._lock.acquire()
        else:
            # The waiting thread holds the queue lock, so the previous owner blocks behind it.
            with self._queue_lock:
                self._lock.acquire()
        self._thread_state.depth = self.depth + 1

    def __exit__(self, *exception_info: object) -> None:
        self._thread_state.depth -= 1
        self._lock.release()


class Terminated(SystemExit):
    """SIGTERM as an exception, with the shell's exit code for that signal."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class StopRequest:
    """A signal handler that records the first signal. A later SIGINT raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._received_time = 0.0

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self.signal_number is None:
            self.signal_number, self._received_time = signal_number, time.monotonic()
        elif (
            signal_number == signal.SIGINT
            and time.monotonic() > self._received_time + _FORCE_EXIT_DELAY_SECONDS
        ):
            raise KeyboardInterrupt


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer the Python handlers of SIGINT, SIGTERM, SIGHUP and SIGUSR1 until the block exits."""
    pending_signals: list[int] = []

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        pending_signals.append(signal_number)

    try:
        with ExitStack() as stack:
            for signal_number in _DEFERRED_SIGNALS:
                if callable(signal.getsignal(signal_number)):
                    stack.enter_context(_install_handler(signal_number, record_signal))
            yield
    finally:
        for pending_signal in pending_signals:
            signal.raise_signal(pending_signal)


@contextmanager
def record_stop_signals() -> Iterator[StopRequest]:
    """Record SIGINT and SIGTERM for the block to poll, then raise `KeyboardInterrupt` or `Terminated`."""
    stop_request = StopRequest()
    with _install_handler(signal.SIGINT, stop_request), _install_handler(signal.SIGTERM, stop_request):
        yield stop_request
    if stop_request.signal_number is not None:
        if callable(previous_handler := signal.getsignal(stop_request.signal_number)):
            previous_handler(stop_request.signal_number, None)
        raise KeyboardInterrupt if stop_request.signal_number == signal.SIGINT else Terminated


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Raise `Terminated` if SIGTERM is received inside the block."""

    def raise_terminated(signal_number: int, frame: FrameType | None) -> NoReturn:
        raise Terminated

    with _install_handler(signal.SIGTERM, raise_terminated):
        yield


@contextmanager
def _install_handler(signal_number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler` for the duration of the block.

    This is a no-op outside the main thread, or if the signal is ignored or handled outside Python.
    """
    previous_handler = signal.getsignal(signal_number)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous_handler in (None, signal.SIG_IGN):
        yield
        return
    signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)

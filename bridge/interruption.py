"""Turns a signal to stop into a KeyboardInterrupt that is not lost, and that cuts no cleanup short.

A handler that just raises is not enough. Python drops an exception that is raised in a finalizer or a weakref callback,
and an extension may replace it with its own. And the handler does not run at all while the main thread waits in a
system call, if the signal came just before that call or went to another thread. So a thread repeats the signal until
the command has ended.
"""

import _thread
import contextlib
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_REPEAT_AFTER = 0.1  # seconds


class _State(threading.local):
    is_asked = False  # a signal came
    holds = 0  # how many `uninterrupted` blocks are open


_state = _State()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """After a signal, the block ends in KeyboardInterrupt, whatever else it raises. For the main thread only."""
    numbers = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # as nohup leaves SIGHUP
    report = sys.unraisablehook
    with _forgetting(), uninterrupted(), contextlib.ExitStack() as undo:
        undo.callback(setattr, sys, "unraisablehook", report)
        sys.unraisablehook = lambda dropped: None if _state.is_asked else report(dropped)
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, _on_signal))
        undo.enter_context(_repeating(numbers))
        try:
            _state.holds -= 1
            yield
        finally:
            _state.holds += 1


@contextlib.contextmanager
def _forgetting() -> Iterator[None]:
    """A signal must not stop a later command of the same process."""
    try:
        yield
    finally:
        _state.is_asked = False


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a short step that must not stop half way. A signal takes effect at its end."""
    _state.holds += 1
    try:
        yield
    finally:
        _state.holds -= 1
        stop_if_asked()


def stop_if_asked() -> None:
    if _state.is_asked and not _state.holds and not _is_stopping():
        raise KeyboardInterrupt


def _is_stopping() -> bool:
    """Whether this code runs to clean up after a KeyboardInterrupt."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _on_signal(number: int, frame: FrameType | None) -> None:
    _state.is_asked = True
    # Until Popen returns, nobody could end the child that it has started.
    if all(each.f_code is not subprocess.Popen.__init__.__code__ for each, _ in traceback.walk_stack(frame)):
        stop_if_asked()


@contextlib.contextmanager
def _repeating(numbers: Collection[int]) -> Iterator[None]:
    """Python writes the number of each signal to a socket at once, in whichever thread received it."""
    main, done = threading.get_ident(), threading.Event()
    reader, writer = socket.socketpair()

    def repeat() -> None:
        while received := reader.recv(1):
            while received[0] in numbers and not done.wait(_REPEAT_AFTER):
                if sys.platform == "win32":
                    _thread.interrupt_main(signal.Signals(received[0]))
                else:
                    signal.pthread_kill(main, received[0])

    with reader, writer:
        writer.setblocking(False)
        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            done.set()
            writer.shutdown(socket.SHUT_WR)
            thread.join()

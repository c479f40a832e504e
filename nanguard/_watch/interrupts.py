"""Holds Ctrl-C back for a moment, until the caller has the step's result.

The bare step returns at once, so Ctrl-C arrives later, while the loop waits for the loss. A watched
step does that waiting itself. To raise from there would lose the new state, and the old is donated.
"""

import signal
import threading

_DELAY = 0.01  # seconds: enough for `state = step(state)` to assign

postponed: list[object] = []  # a list: of two threads that remove its token, only one succeeds


def postpone() -> bool:
    """Gives False if the interrupt could not be sent again."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (
        is_main and callable(signal.getsignal(signal.SIGINT)) and hasattr(signal, "pthread_kill")
    ):
        return False
    postponed[:] = [object()]
    return True


def send_soon() -> None:
    """Call as the result is handed over."""

    def send(main: int, token: object) -> None:
        if _take(token):
            signal.pthread_kill(main, signal.SIGINT)

    for token in _own_tokens():
        threading.Timer(_DELAY, send, [threading.get_ident(), token]).start()


def raise_now() -> None:
    """Call before the next step can donate anything."""
    if any(map(_take, _own_tokens())):
        raise KeyboardInterrupt


def _own_tokens() -> list[object]:
    return list(postponed) if threading.current_thread() is threading.main_thread() else []


def _take(token: object) -> bool:
    try:
        postponed.remove(token)
    except ValueError:
        return False
    return True

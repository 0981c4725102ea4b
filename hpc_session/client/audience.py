"""Whether a page shows this notebook. Without one, Jupyter keeps every message in memory until it comes back."""

import time

from hpc_session.client import owner

_ASK_EVERY = 5.0
_WHILE_AWAY = 300.0  # between a live view's updates, which keep a hub from culling the server
_asked_at, _is_there = float("-inf"), True


def wants_update(sent_at: float) -> bool:
    """`sent_at` is when the view was last updated, by the monotonic clock."""
    global _asked_at, _is_there
    if (now := time.monotonic()) - _asked_at > _ASK_EVERY:
        _asked_at = now
        _is_there = owner.connections() != 0
    return _is_there or now - sent_at > _WHILE_AWAY

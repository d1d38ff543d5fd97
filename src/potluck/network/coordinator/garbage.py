"""Keeps Python's garbage collector from stopping the coordinator often, or for long.

A full collection looks at every object, and no request is answered meanwhile. Each site's
connections and its waiting request for work are hundreds of objects. They live just long enough
for Python to count them as old, so with thousands of sites it would start a full collection every
few seconds, and find next to nothing.
"""

import gc
import threading
import time

REST_FACTOR = 1000
"""After a full collection, the thread waits this many times the CPU time that it took."""
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 10, 600
_NEVER = 2**30


def pace_full_collections() -> None:
    """Start a thread that makes full collections at intervals, and stop Python's automatic ones.

    Python still collects young objects as usual. The objects that exist now, which are mostly
    loaded code, are left out of all collections.
    """
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
    threading.Thread(target=_collect_for_ever, daemon=True, name="garbage").start()


def _collect_for_ever() -> None:
    seconds = 0.0
    while True:
        time.sleep(min(max(REST_FACTOR * seconds, SHORTEST_REST_SECONDS), LONGEST_REST_SECONDS))
        began = time.thread_time()
        gc.collect()
        seconds = time.thread_time() - began

"""For each process that the tests start. To look for garbage in torch takes a third of a short one's time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)

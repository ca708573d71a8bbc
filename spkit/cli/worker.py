"""`spkit worker`"""

from spkit.runtime.link import silence_timeout_s
from spkit.runtime.worker import main


def worker() -> int:
    main(silence_timeout_s())
    return 0

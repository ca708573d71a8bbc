"""`spkit worker`"""

from spkit.ranks.link import silence_timeout_s
from spkit.ranks.worker import main


def worker() -> int:
    main(silence_timeout_s())
    return 0

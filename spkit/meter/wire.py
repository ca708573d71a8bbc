"""Wire bytes: Linux's own count of what this process has written to its TCP sockets."""

import os
import socket
import struct
import sys

# Of struct tcp_info, as it has been since Linux 4.19: notsent_bytes, bytes_sent and bytes_retrans.
_TCP_INFO = struct.Struct("=144xI52xQQ")

ignored: set[int] = set()  # descriptors that carry no tensors: a rank's link to its driver


def bytes_written() -> int | None:
    """A running total, gloo's headers included and TCP's not. None where the system keeps no such count."""
    if sys.platform != "linux":
        return None
    total = 0
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - ignored:
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # closed since the listing, or not TCP
            continue
        if len(info) < _TCP_INFO.size:
            return None
        queued, sent, sent_again = _TCP_INFO.unpack(info)
        total += queued + sent - sent_again
    return total

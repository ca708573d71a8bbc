"""What warm ranks save: a sweep of 20 short lengths on 4 ranks, against one torchrun for each length."""

import os
import socket
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import spkit

LENGTHS = range(1, 21)


def point(seq_len: int) -> None:
    rows = spkit.Padding(seq_len, dist.get_world_size()).shard_len
    spkit.attention(*(torch.randn(1, rows, heads, 64) for heads in (14, 2, 2)), seq_len=seq_len)


def under_torchrun(seq_len: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = f"--nproc-per-node 4 --master-addr 127.0.0.1 --master-port {port}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, str(seq_len)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"torchrun failed:\n{done.stderr}")


def main() -> None:
    start = time.perf_counter()
    with spkit.Ranks(4) as ranks:
        for seq_len in LENGTHS:
            ranks.run(point, seq_len)
        warm_s, laps = time.perf_counter() - start, []
        for _ in range(200):
            start = time.perf_counter()
            ranks.run(lambda: None)
            laps.append(time.perf_counter() - start)
    start = time.perf_counter()
    for seq_len in LENGTHS:
        under_torchrun(seq_len)
    cold_s = time.perf_counter() - start
    print(f"An empty call on warm ranks: {1e3 * statistics.median(laps):.2f} ms, the median of {len(laps)}.")
    print(f"{len(LENGTHS)} lengths: {warm_s:.1f} s with the ranks' start, and {cold_s:.1f} s by torchrun.")
    print(f"Warm ranks are {cold_s / warm_s:.0f} times as fast.")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        point(int(sys.argv[1]))
        dist.destroy_process_group()
    else:
        main()

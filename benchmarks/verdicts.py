"""`spkit.check` on other people's attention, each wrapped as plainly as its interface allows."""

import time
from functools import partial

import peers
import rings
import torch.distributed as dist
from torch import Tensor

import spkit


def xtuner(
    q: Tensor, k: Tensor, v: Tensor, *, seq_len: int, group: dist.ProcessGroup, causal: bool, fresh: bool
) -> Tensor:
    if group is not dist.group.WORLD:
        raise NotImplementedError("xtuner makes its own groups, and cannot be given one")
    local_attn = partial(peers.kernel, causal=causal)
    return peers.xtuner(local_attn, q.size(2), k.size(2), copy=None if fresh else 0)(q, k, v)


def yunchang(q: Tensor, k: Tensor, v: Tensor, *, seq_len: int, group: dist.ProcessGroup, causal: bool) -> Tensor:
    return peers.yunchang(partial(peers.kernel, causal=causal), q.size(2), k.size(2), group)(q, k, v)


def main() -> None:
    entrants = {
        "xtuner": (partial(xtuner, fresh=False), {}),
        "xtuner, loaded afresh for each head count": (partial(xtuner, fresh=True), {}),
        "yunchang's Ulysses": (yunchang, {}),
        "yunchang's ring": (rings.yunchang_ring, {"backward": False}),
        "ring-attention-pytorch": (rings.ring_attention_pytorch, {}),
        "torch's ring": (rings.torch_ring, {}),
        "torch's ring, zigzag": (rings.torch_ring, {"order": "zigzag"}),
        "spkit": (spkit.attention, {}),
    }
    for name, (fn, settings) in entrants.items():
        with spkit.Ranks(4) as ranks:
            start = time.perf_counter()
            verdict = spkit.check(fn, ranks, **settings)
            print(f"\n== {name} ({time.perf_counter() - start:.0f} s)\n{verdict}")


if __name__ == "__main__":
    main()

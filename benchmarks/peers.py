"""xtuner, yunchang, DeepSpeed and spkit behind one signature: `wrap(local_attn, heads, kv_heads) -> fn(q, k, v)`."""

import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import spkit

PEERS = Path(__file__).parents[1] / ".peers"
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    """The one local attention that every contender gets."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def _load(name: str, path: Path) -> ModuleType:
    """One file, without its package's imports, which want mmengine or flash-attn.

    Assertions are compiled out, as under `python -O`, since xtuner asserts that it is not on the CPU.
    """
    module = sys.modules[name] = ModuleType(name)
    module.__package__ = name.rpartition(".")[0]
    exec(compile(path.read_text(), path, "exec", optimize=int(name.startswith("xtuner"))), module.__dict__)
    return module


@cache
def load_xtuner(copy: int) -> ModuleType:
    """xtuner keeps the inner size of its first call for good, so by default each head count gets its own copy."""
    package, folder = f"xtuner{copy}", PEERS / "xtuner/parallel/sequence"
    sys.modules[package] = ModuleType(package)
    setup, _, attention = (
        _load(f"{package}.{n}", folder / f"{n}.py") for n in ("setup_distributed", "comm", "attention")
    )
    setup.init_sequence_parallel(dist.get_world_size())
    return attention


def xtuner(local_attn: Attention, heads: int, kv_heads: int, copy: int | None = None) -> Attention:
    wrapped = load_xtuner(heads if copy is None else copy).sequence_parallel_wrapper(local_attn)
    if heads == kv_heads:
        return wrapped
    return lambda q, k, v: wrapped(q, *(x.repeat_interleave(heads // kv_heads, 2) for x in (k, v)))


@cache
def _yunchang() -> ModuleType:
    return _load("yunchang_all_to_all", PEERS / "yunchang/comm/all_to_all.py")


def yunchang(local_attn: Attention, heads: int, kv_heads: int, group: dist.ProcessGroup | None = None) -> Attention:
    if kv_heads % dist.get_world_size(group):
        raise spkit.Unsupported("yunchang needs P to divide H and K")
    swap = partial(_yunchang().SeqAllToAll4D.apply, group)
    return lambda q, k, v: swap(local_attn(swap(q, 2, 1), swap(k, 2, 1), swap(v, 2, 1)), 1, 2)


def deepspeed(local_attn: Attention, heads: int, kv_heads: int) -> Attention:
    if kv_heads < dist.get_world_size():
        raise spkit.Unsupported("DeepSpeed refuses K < P")
    os.environ.update(DS_ACCELERATOR="cpu", DS_BUILD_OPS="0")
    if str(PEERS) not in sys.path:
        sys.path.append(str(PEERS))
    # Its optional shared-memory all-reduce takes two minutes to compile, and attention does not use it.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    import_module("deepspeed.comm").init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    layer = import_module("deepspeed.sequence.layer").DistributedAttention(local_attn, dist.group.WORLD, 2, 1)
    return lambda q, k, v: layer(q, k, v, 0)


def ours(local_attn: Attention, heads: int, kv_heads: int) -> Attention:
    return partial(spkit.attention, local_attn=local_attn)


CONTENDERS = {"spkit": ours, "xtuner": xtuner, "yunchang": yunchang, "deepspeed": deepspeed}

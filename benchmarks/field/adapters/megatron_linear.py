"""megatron-core's column- and row-parallel layers with `sequence_parallel`, as an MLP on [seq/P, batch, width]."""

import torch
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import nn

import spkit


def parallelize(mlp, layout, group):
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(group.size())
    config = ModelParallelConfig(group.size(), sequence_parallel=True, use_cpu_initialization=True)
    common = {"config": config, "init_method": nn.init.zeros_, "bias": False, "skip_bias_add": False}
    up, down = ColumnParallelLinear(8, 24, **common), RowParallelLinear(24, 8, input_is_parallel=True, **common)
    for layer, whole, dim in (up, mlp[0], 0), (down, mlp[2], 1):
        layer.weight.data = whole.weight.data.chunk(group.size(), dim)[group.rank()]
        layer.register_forward_hook(lambda layer, args, output_and_bias: output_and_bias[0])
    return nn.Sequential(up, mlp[1], down)


def check(ranks):
    mlp = nn.Sequential(nn.Linear(8, 24, bias=False), nn.GELU(), nn.Linear(24, 8, bias=False))
    settings = {"dim": 0, "split": {"0.weight": 0, "2.weight": 1}, "strict": True}
    return spkit.check_module(mlp, parallelize, lambda seq_len: torch.randn(seq_len, 2, 8), ranks, **settings)

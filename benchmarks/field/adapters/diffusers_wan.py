"""diffusers' Wan video model, which cuts the whole inputs itself. The tokens are the frames of a one-patch video."""

import torch
import transformers  # noqa: F401  diffusers calls Logger.warning_once, which only transformers adds
from diffusers import ContextParallelConfig, WanTransformer3DModel

import spkit


def parallelize(model, layout, group):
    model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=group.size()))
    return model


def inputs(seq_len):
    video, text, timestep = torch.randn(2, 4, seq_len, 2, 2), torch.randn(2, 5, 16), torch.tensor([3, 500])
    # With return_dict=True, one of diffusers' own hooks raises.
    return {"hidden_states": video, "encoder_hidden_states": text, "timestep": timestep, "return_dict": False}


def where(case):
    return case.seq_len % case.world_size == 0


def check(ranks):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "ffn_dim": 32, "num_layers": 2}
    model = WanTransformer3DModel(num_attention_heads=2 * ranks.world_size, attention_head_dim=12, **sizes)
    return spkit.check_module(model, parallelize, inputs, ranks, order="whole", dim=2, where=where, strict=True)

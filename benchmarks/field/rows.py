"""What the field record runs, and what each row is expected to show."""

from dataclasses import dataclass, field

MINDSPEED = "MindSpeed@028de58c"  # not on PyPI
EINOPS = "einops==0.8.2"


@dataclass(frozen=True)
class Row:
    name: str
    release: str
    adapter: str
    expected: str  # in the words of run.outcome
    settings: dict[str, object] = field(default_factory=dict)  # for the adapter's `check`
    ranks: int = 3  # the fewest at which a ring has a direction
    needs: tuple[str, ...] = ()  # other releases, which it imports


ULYSSES = {"backend": "native", "dtype": "float32", "ulysses": 2}
RING = {"backend": "_native_flash", "dtype": "float16", "ring": 2}
RING_OF_3 = RING | {"ring": 3}
UNIFIED = {"backend": "flash", "dtype": "float16", "ring": 2, "ulysses": 2}
# In float16 it rounds dq to bfloat16, which is just past the tolerance in one case.
USP = {"ulysses": 2, "ring_impl": "basic", "kernel": "FA", "dtype": "bfloat16"}
NPU_RING = {"ulysses": 1, "ring_impl": "basic_npu", "kernel": "NPU", "dtype": "float16", "backward": False}

CRASHES = "crashed in backward"
FIRST_ATTENTION = "transformer_blocks.0.attn"

ROWS = [
    # Either side of diffusers' PR 13328, and of the fix for its issue 14265.
    Row("diffusers-ulysses-before", "diffusers==0.37.1", "diffusers_attention", CRASHES, ULYSSES, ranks=2),
    Row("diffusers-ulysses-after", "diffusers==0.38.0", "diffusers_attention", "passes", ULYSSES, ranks=2),
    Row("diffusers-ring-before", "diffusers==0.39.0", "diffusers_attention", f"{CRASHES}, wrong gradient", RING, 2),
    Row("diffusers-ring-after", "diffusers==0.40.0", "diffusers_attention", "passes", RING, ranks=2),
    Row("diffusers-ring-of-3", "diffusers==0.43.0", "diffusers_attention", "wrong gradient", RING_OF_3),
    Row("diffusers-flash-unified", "diffusers==0.43.0", "diffusers_attention", "passes", UNIFIED, ranks=4),
    Row("diffusers-wan", "diffusers==0.43.0", "diffusers_wan", "passes", ranks=2),
    Row("diffusers-qwen-image", "diffusers==0.43.0", "diffusers_qwen_image", f"wrong output at {FIRST_ATTENTION}"),
    Row("ms-swift", "ms-swift==4.6.0", "ms_swift", "wrong gradient"),
    Row("ring-flash-attn-zigzag", "ring-flash-attn==0.1.8", "ring_flash_attn_zigzag", "passes"),
    # Only with a window and no causal mask. Its README says that windows are not supported, but it takes them.
    Row("ring-flash-attn-llama3", "ring-flash-attn==0.1.8", "ring_flash_attn_llama3", "wrong output"),
    Row("megatron-linear", "megatron-core==0.16.1", "megatron_linear", "passes", ranks=2),
    Row("megatron-slicer", "megatron-core==0.16.1", "megatron_slicer", "passes", ranks=2),
    Row("mindspeed-sbh", MINDSPEED, "mindspeed_sbh", "passes", needs=(EINOPS,)),
    Row("mindspeed-tnd", MINDSPEED, "mindspeed_tnd", "passes", needs=(EINOPS,)),
    Row("yunchang-usp", "yunchang==0.6.4", "yunchang_usp", "passes", USP, ranks=4),
    Row("yunchang-npu", "yunchang==0.6.4", "yunchang_usp", "wrong output", NPU_RING, ranks=2),
]

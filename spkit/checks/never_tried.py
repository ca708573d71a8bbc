"""What no check tries, whatever code it is given. A verdict lists these apart from its own gaps."""

OF_ANY = (
    "a slow link or stream, on which a collective or a kernel that nothing waits for ends late",
    "another backend's rules, such as NCCL's that two ranks may both send first only within a batch",
    "unwritten memory that holds other than spkit's NaN, 100 and 1, or that torch.empty did not give",
    "global settings and environment variables other than the ranks' own, which lack this process's changes "
    "and keep those of earlier calls and cases",
    "a setting that a script's function or a closure shares with a module by a bare name, unless it is a whole global "
    "that is alike here and on the ranks (write module.NAME)",
    "ranks seeded otherwise than these, on which a random draw that nothing broadcasts may happen to agree",
)
OF_SHARDS = ("shards that are strided, or hold NaN in pad rows",)
OF_BACKWARD = (
    "forward under no_grad",
    "inputs that need no gradient",
    "a strided gradient from above",
    "a gradient from above so small or large that a step in float16 would lose it",
    "a second backward, as of another layer, which would overwrite a gradient that is left in a reused buffer",
    "a gradient of a gradient",
)
OF_A_MODULE = (
    "a second call",
    "backward from only some of the outputs, so an error in a slight one's gradient may pass (up to four scalars are "
    "tried singly, at the longest length with pad rows and the longest without)",
    "a gradient from above that is all 0 or, but for a scalar at two lengths, all 1, or a scalar's outside 0 to 1",
    "an optimizer's step",
    "a subgroup, or fewer ranks",
    "an empty cache that inputs fills, or that spkit cannot empty after unsharded runs, as in an installed library",
    "a first rank like the others: it alone also runs inputs and the unsharded module, and so may differ in an "
    "iterator, a bounded lru_cache or a flag, which can part the ranks",
    "what a deep copy of the module or its inputs loses, since only copies run",
    "other inputs or weights, which may overflow, take another branch, or carry a state further",
    "what forward keeps outside the module, as in a global tracker of losses",
)
OF_DRAWN_INPUTS = ("another seed, so a count or a flag that inputs draws may be the same at every length",)
OF_ATTENTION = (
    "some pairs of difficulties, such as long sequences with awkward heads, and most sets of three",
    "sizes and options that no case has, such as a window of 1, or of another size beside shards, documents and runs",
    "inputs so small or large that a step in float16 would lose them",
    "an argument, such as a list of lengths, that is changed in place and passed again",
)
OF_PREFILL = ("a query whose scores are all far below 0",)
OF_DECODE = ("requests with unequal numbers of new tokens",)

ALL = (*OF_ANY, *OF_SHARDS, *OF_BACKWARD, *OF_A_MODULE, *OF_DRAWN_INPUTS, *OF_ATTENTION, *OF_PREFILL, *OF_DECODE)

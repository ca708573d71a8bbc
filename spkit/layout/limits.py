"""The stated limits. Each is well above real use, and is there to turn a slip of the finger into a quick error."""

MAX_SEQ_LEN = 2**24
MAX_WORLD_SIZE = 2**14
MAX_LOCAL_RANKS = 64
MAX_TRACED_RANKS = 1024
MAX_POINTS = 2000  # in a sweep, for each method
MAX_HEADS = 4096
MAX_LAYERS = 1024
MAX_PLANNED_CARDS = 1024  # for a whole model, where each plan's traffic is worked out between all pairs of them

"""`Layout.balanced` on fresh packs of the published lengths: its balance, its bytes, and the time that it takes."""

import time
from statistics import mean

import spkit
from spkit.layout.balance import fewest_rows
from spkit.studies.documents import published
from spkit.text.display import text_table

HEADER = ("S", "P", "longest", "packs", "documents", "worst imbalance", "share of an all-gather", "lower bound", "ms")
SETTINGS = [
    (2**16, 8, 2**14, 200),
    (2**18, 32, 2**16, 100),
    (2**16, 8, 2**16, 200),
    (2**16, 8, 256, 20),
    (2**24, 32, 176, 1),
]


def measure(seq_len: int, ranks: int, longest: int, packs: int) -> list[object]:
    documents, imbalances, shares, bounds, seconds = [], [], [], [], []
    for seed in range(packs):
        cu_seqlens = published(longest).pack(seq_len, seed)
        start = time.perf_counter()
        layout = spkit.Layout.balanced(cu_seqlens, ranks)
        seconds.append(time.perf_counter() - start)
        problem = spkit.Problem.of("gpt2", seq_len, ranks, causal=True, cu_seqlens=cu_seqlens, order=layout)
        cost, everything = spkit.predict(problem, "gather_kv"), spkit.Problem.of("gpt2", seq_len, ranks)
        documents.append(len(cu_seqlens) - 1)
        imbalances.append(cost.imbalance)
        shares.append(cost.bytes_total / spkit.predict(everything, "gather_kv").bytes_total)
        bounds.append(fewest_rows(cu_seqlens, ranks) / (ranks - 1) / seq_len)
    sizes = [f"{n:,}" for n in (seq_len, ranks, longest, packs, round(mean(documents)))]
    times = f"{1e3 * mean(seconds):,.0f}, at most {1e3 * max(seconds):,.0f}"
    return [*sizes, f"{max(imbalances):.3f}", f"{mean(shares):.4f}", f"{mean(bounds):.4f}", times]


if __name__ == "__main__":
    print(text_table(HEADER, [measure(*setting) for setting in SETTINGS]))

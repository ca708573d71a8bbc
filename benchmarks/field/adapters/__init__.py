"""One adapter for each library or path. Each `check(ranks)` returns spkit's verdict. Copy the nearest.

Code that needs flash-attn or torch_npu is imported inside the function, since only the ranks have their substitutes.
"""

import loader

loader.prepare()  # here, so that every rank that is sent an adapter runs it too. A full installation needs none of it.

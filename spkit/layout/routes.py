"""The exact ways to a broadcast or an int64 all-reduce on a chip that lacks it, with their predicted bytes."""

from typing import NamedTuple

from spkit.layout.chips import Chip, can, first_supported

ROUTES = ("gather", "lean")
LIMB_BITS = 22  # three limbs hold an int64, and 512 of them add up within an int32


class Way(NamedTuple):
    name: str
    bytes_total: int


def broadcast_way(chip: Chip | None, route: str, nbytes: int, world_size: int) -> Way:
    lean = {}
    if can(chip, "all_to_all", "uint8", world_size):
        lean["all_to_all"] = nbytes
    if can(chip, "all_reduce", "int32", world_size, "sum"):
        lean["all_reduce"] = 2 * 4 * -(-nbytes // 4)
    return _cheapest(chip, lean if route == "lean" else {}, nbytes, world_size)


def int64_reduce_way(chip: Chip | None, route: str, count: int, world_size: int, op: str) -> Way:
    lean = {}
    if can(chip, "all_to_all", "int64", world_size):
        lean["all_to_all"] = 2 * 8 * world_size * -(-count // world_size)
    if can(chip, "all_reduce", "int32", world_size, op):
        if op == "sum" and world_size <= 2 ** (31 - LIMB_BITS):
            lean["limbs"] = 2 * 12 * count
        elif op in ("max", "min"):
            lean["halves"] = 2 * 8 * count
    return _cheapest(chip, lean if route == "lean" else {}, 8 * count, world_size)


def _cheapest(chip: Chip | None, ways: dict[str, int], nbytes: int, world_size: int) -> Way:
    """`ways` are in bytes for each rank but one. Gathering wins ties, and so wins for the smallest tensors."""
    if not ways or can(chip, "all_gather", "uint8", world_size):
        ways = {first_supported(chip, ["all_gather"], "uint8", world_size): world_size * nbytes, **ways}
    name = min(ways, key=ways.__getitem__)
    return Way(name, (world_size - 1) * ways[name])

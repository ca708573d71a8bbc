"""vllm-ascend's 310P adaptation."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from spkit.ascend.shims_310p import set_route
from spkit.ops.groups import chip_of


def communication_adaptation_310p(route: str = "gather") -> Callable[[], object]:
    """Install the shims for good, however often it is called. Returns a function that removes them."""
    set_route(route)
    return lambda: set_route(None)


def is_310p() -> bool:
    """Whether the chip, real or emulated, is a 310P. Asking initialises the NPU, so ask on a rank."""
    chip = chip_of("npu")
    return chip is not None and chip.name == "310p"


@dataclass
class ParallelConfig:
    data_parallel_master_port: int = 29500
    _port_from_environment: int = field(default=0, init=False, repr=False)

    def get_next_dp_init_port(self) -> int:
        """A new port at each call, counting up from VLLM_DP_MASTER_PORT where that is set and not 0."""
        text = os.environ.get("VLLM_DP_MASTER_PORT", "").strip() or "0"
        if not text.isdecimal() or int(text) > 65535:
            raise ValueError(f"VLLM_DP_MASTER_PORT must be a port number, not {text!r}.")
        if int(text) not in (0, self._port_from_environment):
            self.data_parallel_master_port = self._port_from_environment = int(text)
        self.data_parallel_master_port += 1
        return self.data_parallel_master_port - 1

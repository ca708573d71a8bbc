"""The Jupyter kernel on which `spkit report` runs notebooks through papermill."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import papermill
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync

from spkit.ranks.hosts import on_cluster
from spkit.ranks.ranks import Ranks


class Kernel:
    """It starts with the first notebook that it is given, and serves the next ones too until it is stopped."""

    def __init__(self, **link: str) -> None:
        self._link = link
        self._manager: _Manager | None = None

    def execute(self, source: Path, executed: Path, parameters: dict[str, Any]) -> None:
        self._manager = self._manager or _Manager(kernel_name="spkit", **self._link)
        logging.getLogger("papermill").setLevel(logging.ERROR)  # it would call unknown a name that its reader drops
        try:
            papermill.execute_notebook(
                _literally(source), _literally(executed), parameters, kernel_name="spkit", language="python",
                km=self._manager, progress_bar={"desc": source.stem, "unit": "cell"},
            )  # fmt: skip
        except KeyboardInterrupt:
            logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # the abandoned cell would log its kernel's end
            raise
        finally:
            self._manager.close_client()

    def stop(self) -> None:
        manager, self._manager = self._manager, None
        if manager and manager.has_kernel:
            run_sync(manager.shutdown_kernel)()


class _Manager(AsyncKernelManager):
    """papermill makes a client for each notebook, and leaves it open where the kernel is not its own."""

    _client: Any = None

    def client(self, **options: Any) -> Any:
        self._client = super().client(**options)
        return self._client

    def close_client(self) -> None:
        client, self._client = self._client, None
        if client:
            client.stop_channels()


@contextmanager
def own_kernel() -> Iterator[Kernel]:
    """One of this very Python, whatever "python3" has been registered to mean."""
    with tempfile.TemporaryDirectory() as folder, _workers_kept():
        spec = Path(folder, "kernels", "spkit", "kernel.json")
        spec.parent.mkdir(parents=True)
        quiet = "--log-level=CRITICAL"  # an interrupted kernel logs tracebacks of its own shutdown
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", quiet]
        spec.write_text(json.dumps({"argv": argv, "display_name": "spkit", "language": "python"}))
        # Socket files in a private folder keep other users out, where the path is short enough for them.
        kernel = Kernel(transport="ipc", ip=f"{folder}/kernel") if len(os.fsencode(folder)) < 90 else Kernel()
        with _environment("JUPYTER_PATH", os.pathsep.join(filter(None, [folder, os.environ.get("JUPYTER_PATH")]))):
            try:
                yield kernel
            finally:
                kernel.stop()


@contextmanager
def _workers_kept() -> Iterator[None]:
    """On a cluster, one set of workers serves all the notebooks, and is dismissed at the end."""
    with _environment("SPKIT_KEEP_WORKERS", "1"):
        yield
    if on_cluster():
        with suppress(ConnectionError, ValueError), _environment("SPKIT_JOIN_TIMEOUT", "30"):
            Ranks(1).close()


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


def _literally(path: Path) -> str:
    """papermill takes a path for a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")

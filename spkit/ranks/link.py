"""The connection between the driver and one rank. Both ends prove the key before anything is unpickled.

It is not encrypted.
"""

import hmac
import io
import marshal
import os
import pickle
import platform
import secrets
import socket
import stat
import struct
import sys
import threading
import time
from contextlib import suppress
from functools import _lru_cache_wrapper, lru_cache
from importlib import import_module, metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

import spkit
from spkit.text.values import positive

HANDSHAKE_S = 10
_CAPTURING = "transformers.utils.output_capturing"
_LENGTH = struct.Struct("!Q")


class WrongKey(ConnectionError):
    pass


def _registered_model(kind: type, recordable: Any) -> Any:
    dict.__setitem__(import_module(_CAPTURING)._CAN_RECORD_REGISTRY, str(kind), recordable)
    return object.__new__(kind)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle takes only plain modules by name, and so refuses a function that mentions torch.ops.
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType and sys.modules.get(obj.__name__) is obj:
            return import_module, (obj.__name__,)
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which tracebacks and the meter show
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, _lru_cache_wrapper) and obj.__module__ == "__main__":  # pickle would look it up by name
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        # Unpickling a device's tensor would initialise that device in the notebook's kernel.
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, torch.Tensor) and obj.device.type not in ("cpu", "meta"):
            return _on_the_cpu(obj).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # torch gives a parametrized module a class of its own that refuses to be saved, since pickle could not find it.
        if torch and isinstance(obj, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(obj):
            return object.__new__, (type(obj),), vars(obj)
        # transformers leaves hooks on a model that has returned hidden states. They must find the rank's own collector.
        capturing = sys.modules.get(_CAPTURING)
        if obj is getattr(capturing, "_active_collector", self):
            return getattr, (capturing, "_active_collector")
        # And a model returns those, or its routers' loss, only in a process where some __init__ has registered them.
        if recordable := dict.get(getattr(capturing, "_CAN_RECORD_REGISTRY", {}), str(type(obj))):
            return _registered_model, (type(obj), recordable), obj.__getstate__()
        reduced = super().reducer_override(obj)
        # torch.compile looks for a function's globals in the module that they name, and a rank's __main__ is not the
        # notebook's. Where they name none, it reads the function's own.
        if isinstance(obj, FunctionType) and obj.__globals__.get("__name__") == "__main__":
            self.globals_ref.get(id(obj.__globals__), {}).pop("__name__", None)
        return reduced


def _on_the_cpu(x: Any) -> Any:
    """A weight stays one, or the ranks would neither train it nor judge its gradient."""
    if issubclass(type(x), sys.modules["torch"].nn.Parameter):
        return x  # torch pickles it as its data, which comes by here in turn
    return x.detach().cpu().requires_grad_(x.requires_grad and x.is_leaf)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


class Link:
    """Messages are (kind, body) of plain types. Functions and results travel inside them, already pickled."""

    def __init__(self, connection: socket.socket, key: bytes, *, driver: bool, silence_s: float | None) -> None:
        self.socket, self._sending = connection, threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(HANDSHAKE_S)
        try:
            self._prove(key, driver)
        except OSError:
            self.close()
            raise
        connection.settimeout(silence_s)
        if silence_s:
            threading.Thread(target=self._beat, args=(silence_s / 5,), daemon=True).start()

    def _prove(self, key: bytes, driver: bool) -> None:
        mine = secrets.token_bytes(32)
        self.socket.sendall(mine)
        theirs = self._read(32)
        # The role is part of the proof, so that neither end's proof can be played back to it.
        self.socket.sendall(hmac.digest(key, bytes([driver]) + theirs + mine, "sha256"))
        if not hmac.compare_digest(self._read(32), hmac.digest(key, bytes([not driver]) + mine + theirs, "sha256")):
            raise WrongKey("The other end has another key. Every node needs a copy of the same SPKIT_KEY_FILE.")

    def send(self, kind: str, body: Any = None) -> None:
        data = pickle.dumps((kind, body))
        with self._sending:
            rest = memoryview(_LENGTH.pack(len(data)) + data)
            while rest:  # not sendall, whose timeout would be for the whole message
                rest = rest[self.socket.send(rest) :]

    def receive(self) -> tuple[str, Any]:
        """The next message. TimeoutError where the other end falls silent, and ConnectionError where it has gone."""
        while True:
            kind, body = pickle.loads(self._read(*_LENGTH.unpack(self._read(_LENGTH.size))))
            if kind != "beat":
                return kind, body

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError("the connection closed")
            data += more
        return bytes(data)

    def _beat(self, interval_s: float) -> None:
        with suppress(OSError):
            while True:
                self.send("beat")
                time.sleep(interval_s)


def read_key(path: str | None) -> bytes:
    make = "Make one with `(umask 077; openssl rand -hex 32 > ~/.spkit-key)`, and copy it to every node."
    if not path:
        raise ValueError(f"SPKIT_KEY_FILE must name the file that holds the cluster's key. {make}")
    file = Path(path).expanduser()
    try:
        status, key = file.stat(), file.read_bytes().strip()
    except OSError as error:
        raise ValueError(f"SPKIT_KEY_FILE: {file} cannot be read ({error.strerror}). {make}") from None
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
        raise ValueError(f"SPKIT_KEY_FILE: {file} must be yours and closed to others. Run `chmod 600 {file}`.")
    if len(key) < 16:
        raise ValueError(f"SPKIT_KEY_FILE: {file} holds {len(key)} characters, and a key needs 16 or more. {make}")
    return key


def read_address(text: str | None) -> tuple[str, int]:
    host, _, port = (text or "").strip().rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 65536:
        raise ValueError(f"SPKIT_ADDRESS must be the host:port where the notebook listens for ranks, not {text!r}.")
    return host.strip("[]"), int(port)


def read_seconds(variable: str, default: float) -> float:
    return positive(variable, os.environ.get(variable) or default)


def join_timeout_s() -> float:
    return read_seconds("SPKIT_JOIN_TIMEOUT", 300)


def silence_timeout_s() -> float:
    return read_seconds("SPKIT_SILENCE_TIMEOUT", 60)


def versions() -> dict[str, str]:
    """What must match at both ends for pickled code to mean the same."""
    python = ".".join(platform.python_version_tuple()[:2])
    return {"spkit": spkit.__version__, "torch": metadata.version("torch").split("+")[0], "python": python}

"""Two torchrun agents of two workers each: in two network namespaces where allowed, and on loopback otherwise."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import PATIENCE_S, eventually, free_port, peek
from torch.distributed import TCPStore

import spkit
from spkit.ranks.link import read_key

HOSTS = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, and only ever inside the two namespaces


class TwoNodes:
    def __init__(self, folder):
        self.folder, self.processes, self.spaces = folder, [], [f"spkit-{os.getpid()}-{node}" for node in "ab"]
        self.separate = bool(shutil.which("ip")) and self._make_namespaces()
        self.host, self.port, self.key = HOSTS[0] if self.separate else "127.0.0.1", free_port(), secrets.token_hex(32)
        (folder / "key").touch(0o600)
        (folder / "key").write_text(self.key + "\n")
        self.environment = {
            **os.environ,
            "SPKIT_ADDRESS": f"{self.host}:{free_port()}",
            "SPKIT_KEY_FILE": str(folder / "key"),
            "SPKIT_SILENCE_TIMEOUT": "6",
            "SPKIT_JOIN_TIMEOUT": str(PATIENCE_S),
            "GLOO_SOCKET_IFNAME": "wire" if self.separate else "lo",
            "OMP_NUM_THREADS": "1",
        }

    def _make_namespaces(self):
        a, b = self.spaces
        lines = [f"netns add {a}", f"netns add {b}", f"link add wire netns {a} type veth peer name wire netns {b}"]
        for space, host in zip(self.spaces, HOSTS):
            lines += [
                f"-n {space} {step}" for step in (f"addr add {host}/30 dev wire", "link set wire up", "link set lo up")
            ]
        return all(subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0 for line in lines)

    def start(self, node, *command, **environment):
        prefix = ["ip", "netns", "exec", self.spaces[node]] if self.separate else []
        with open(self.folder / f"{len(self.processes)}.log", "w") as log:
            process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, command)],
                env=self.environment | environment,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def agent(self, node, restarts=0):
        options = f"--nnodes 2 --nproc-per-node 2 --node-rank {node} --max-restarts {restarts}"
        where = f"--master-addr {self.host} --master-port {self.port}"
        return self.start(
            node, "-m", "torch.distributed.run", *options.split(), *where.split(), "-m", "spkit", "worker"
        )

    def log(self, process):
        return (self.folder / f"{self.processes.index(process)}.log").read_text()

    def kill(self, process, how=signal.SIGKILL):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(how)

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                self.kill(process)
                process.wait()
        for space in self.spaces if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "del", space], capture_output=True)


@pytest.fixture
def nodes(tmp_path):
    nodes = TwoNodes(tmp_path)
    yield nodes
    nodes.close()


DRIVER = """
import json, pathlib, sys, time
import spkit, torch, torch.distributed as dist
from spkit import studies
folder = pathlib.Path(sys.argv[1])

def attend():
    x = torch.ones(1, 512, 16, 64)
    with spkit.Meter() as meter:
        spkit.attention(x, x, x, window=1)
    return meter.bytes_to

def link_bytes():
    lines = (line.split() for line in open("/proc/net/dev"))
    return sum(int(line[1]) + int(line[9]) for line in lines if line[0] == "wire:")

def waits_at_3_and_5(q, k, v, **rest):
    if rest["seq_len"] in (3, 5):
        (folder / f"at{rest['seq_len']}").touch()
        time.sleep(9999)
    return spkit.attention(q, k, v, **rest)

run = spkit.Run("study", seq_lens=[2, 3, 4, 5, 6], out_dir=folder, repeats=1)
run.ranks
before, sent = link_bytes(), run.ranks.run(attend)
crossing = sum(n for rank, to in enumerate(sent) for peer, n in to.items() if rank // 2 != peer // 2)
(folder / "link.json").write_text(json.dumps([link_bytes() - before, crossing]))
run.sweep([studies.attention.method(waits_at_3_and_5)])
"""


def test_a_sweep_outlives_a_killed_node_and_a_cut_link_and_then_a_report_ends_cleanly(nodes):
    agents = [nodes.agent(0), nodes.agent(1, restarts=3)]
    driver, results = nodes.start(0, "-c", DRIVER, nodes.folder, SPKIT_KEEP_WORKERS="1"), nodes.folder / "study.csv"

    eventually((nodes.folder / "at3").exists)
    for worker in psutil.Process(agents[1].pid).children():
        worker.kill()
    eventually((nodes.folder / "at5").exists)
    if nodes.separate:
        subprocess.run(["ip", "-n", nodes.spaces[1], "link", "set", "wire", "down"], check=True)
    else:
        nodes.kill(agents[1], signal.SIGSTOP)
    eventually(lambda: results.read_text().count("failed\n") == 2)
    if nodes.separate:
        subprocess.run(["ip", "-n", nodes.spaces[1], "link", "set", "wire", "up"], check=True)
    else:
        nodes.kill(agents[1], signal.SIGCONT)

    assert driver.wait(PATIENCE_S) == 0, nodes.log(driver)
    table = spkit.load_results(results)
    assert list(table.status) == ["ok", "failed", "ok", "failed", "ok"]
    assert table.reason.str.match(r"Rank [23] on .* has gone")[1] and table.reason.str.match(r"Rank [23] .* silent")[3]
    if nodes.separate:
        interface, metered = json.loads((nodes.folder / "link.json").read_text())
        print(f"The interface counted {interface:,} bytes, and the meter {metered:,}.")
        assert metered == 2**24 and interface == pytest.approx(metered, rel=0.01)

    out, settings = nodes.folder / "out", ["-p", "seq_lens", 5, "-p", "chunks", 2, "-p", "world_size", "2,4"]
    report = nodes.start(0, "-m", "spkit", "report", "07", "--out", out, *settings)
    assert [process.wait(PATIENCE_S) for process in (report, *agents)] == [0, 0, 0], nodes.log(report)
    assert set(spkit.load_results(out).world_size) == {2, 4}
    assert [kind["node"] for kind in json.loads((out / "07_your_own_study.json").read_text())["hardware"]] == [0, 1]
    assert not any(nodes.key.encode() in file.read_bytes() for file in [*out.iterdir(), *nodes.folder.glob("*.log")])


@pytest.fixture
def lone_worker(tmp_path, monkeypatch):
    """Starts one worker by hand, on loopback, for a driver in this process."""
    (key := tmp_path / "key").touch(0o600)
    key.write_text(secrets.token_hex(32))
    for name, value in {"ADDRESS": f"127.0.0.1:{free_port()}", "KEY_FILE": str(key), "JOIN_TIMEOUT": "600"}.items():
        monkeypatch.setenv(f"SPKIT_{name}", value)
    started = []

    def start(prelude="", **environment):
        script = f"import spkit.cli, sys; {prelude}\nsys.exit(spkit.cli.main(['worker']))"
        environment = {**os.environ, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", **environment}
        started.append(
            subprocess.Popen([sys.executable, "-c", script], env=environment, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_worker_of_another_version_or_key_is_turned_away(lone_worker, tmp_path):
    (other := tmp_path / "other").touch(0o600)
    other.write_text(secrets.token_hex(32))
    stranger = lone_worker(SPKIT_KEY_FILE=str(other))
    wait_for_stranger = (
        f"import psutil, time\nwhile psutil.Process({stranger.pid}).status() != 'zombie': time.sleep(0.1)"
    )
    outdated = lone_worker(f"spkit.__version__ = '0.0.1'; {wait_for_stranger}")
    with pytest.raises(ConnectionError, match=r"Rank 0 on .* has spkit 0\.0\.1"):
        spkit.Ranks(1)
    assert "another key" in stranger.communicate()[1] and "has spkit 0.0.1" in outdated.communicate()[1]


@pytest.fixture
def rendezvous():
    server = socket.create_server(("127.0.0.1", 0))  # torchrun's store, held to loopback
    store = TCPStore(
        *server.getsockname(), is_master=True, wait_for_workers=False, master_listen_fd=server.detach(), use_libuv=False
    )
    yield {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def test_kept_workers_do_not_keep_their_substitute_kernels(lone_worker, rendezvous):
    lone_worker(GLOO_SOCKET_IFNAME="lo", **rendezvous)
    spkit.Ranks(1, cpu_kernels=True).close(keep_workers=True)
    with spkit.Ranks(1) as ranks:
        assert ranks.run(lambda: sys.modules["spkit.cpu_kernels.supply"].supplied) == [[]]


def test_workers_wait_out_a_pause_and_are_dismissed_after_a_last_call_that_hung(lone_worker, rendezvous):
    worker = lone_worker(GLOO_SOCKET_IFNAME="lo", **rendezvous)
    with spkit.Ranks(1) as ranks:
        ranks.run(lambda: os.putenv("SPKIT_JOIN_TIMEOUT", "0.01"))  # so that, once restarted, it tries only once
        for _ in range(2):
            with ranks.deadline(0.2), pytest.raises(spkit.RankError, match="stuck"):
                ranks.run(time.sleep, 9999)
            eventually(lambda: worker.poll() is not None or any(e.kind == "hello" for e in peek(ranks._pool.events)))
            assert worker.poll() is None
    assert worker.wait(PATIENCE_S) == 0


def test_joining_has_a_deadline(lone_worker, monkeypatch):
    monkeypatch.setenv("SPKIT_JOIN_TIMEOUT", "0.2")
    with pytest.raises(ConnectionError, match=r"Ranks \[0, 1\] did not join in 0\.2 s"):
        spkit.Ranks(2)
    assert "No notebook answered" in lone_worker().communicate()[1]


def test_a_key_that_others_can_read_is_refused(tmp_path):
    (key := tmp_path / "key").write_text(secrets.token_hex(32))
    key.chmod(0o640)
    with pytest.raises(ValueError, match="chmod 600"):
        read_key(str(key))

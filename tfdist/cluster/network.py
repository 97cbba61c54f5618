"""Tasks' addresses: finding free ports, and asking whether a task answers on one."""

import contextlib
import dataclasses
import enum
import ipaddress
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tfdist.errors import UserError
from tfdist.process import children
from tfdist.process.private_network import PrivateNetwork
from tfdist.tensorflow_internals import GET_STATUS

T = TypeVar("T")
R = TypeVar("R")

# HTTP/2's opening and an empty SETTINGS frame. The kernel accepts connections for a frozen process too, so a task only
# counts as present once it has sent something back.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_FRAME_HEADER = struct.Struct(">xHBBI")  # HTTP/2's: the length (here under 64 kB), the type, the flags and the stream.
_DATA, _HEADERS, _END_STREAM, _END_HEADERS = 0, 1, 1, 4
PROBE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Task:
    """One process of a cluster."""

    job: str
    index: int
    host: str
    port: int

    @property
    def name(self) -> str:
        return "chief" if self.job == "chief" else f"{self.job} {self.index}"

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"{self.name} at {self.address}"


class Liveness(enum.Enum):
    """What a probe found."""

    PRESENT = enum.auto()
    REFUSED = enum.auto()
    SILENT = enum.auto()


def probe(task: Task, private: PrivateNetwork | None = None) -> Liveness:
    """Asks whether a task's server is there, on the machine's network or on a private one."""
    try:
        with _connect(task, private) as connection:
            return Liveness.PRESENT if connection.recv(4096) else Liveness.SILENT
    except ConnectionRefusedError:
        return Liveness.REFUSED
    except OSError:
        return Liveness.SILENT


def takes_calls(task: Task, private: PrivateNetwork | None = None) -> bool:
    """Whether the task's server has a thread free for a call. gRPC answers a `probe` without one.

    The request is written by hand, since gRPC's client would start threads, after which this process could not fork.
    """
    fields = {b":method": b"POST", b":scheme": b"http", b":path": GET_STATUS.encode(), b":authority": b"tfdist"}
    fields |= {b"content-type": b"application/grpc", b"te": b"trailers"}
    headers = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in fields.items())
    frames = [(_HEADERS, _END_HEADERS, headers), (_DATA, _END_STREAM, bytes(5))]  # Five zeros are an empty message.
    with contextlib.suppress(OSError, struct.error), _connect(task, private) as connection:
        for kind, flags, payload in frames:
            connection.sendall(_FRAME_HEADER.pack(len(payload), kind, flags, 1) + payload)
        with connection.makefile("rb") as reply:
            while True:
                length, kind, _, _ = _FRAME_HEADER.unpack(reply.read(_FRAME_HEADER.size))
                if kind == _HEADERS:
                    return True
                reply.read(length)
    return False


@contextlib.contextmanager
def _connect(task: Task, private: PrivateNetwork | None) -> Iterator[socket.socket]:
    address = task.host, task.port
    with private.socket() if private else socket.create_connection(address, PROBE_SECONDS) as connection:
        if private:
            connection.settimeout(PROBE_SECONDS)
            connection.connect(address)
        connection.sendall(_GREETING)
        yield connection


def probe_all(tasks: Iterable[Task], private: PrivateNetwork | None = None) -> dict[Task, Liveness]:
    """Probes the tasks all at once."""
    tasks = list(tasks)
    return dict(zip(tasks, map_on_threads(lambda task: probe(task, private), tasks), strict=True))


def map_on_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`. No thread outlives the call, so the caller may fork afterwards."""
    threads: list[threading.Thread] = []
    with ThreadPoolExecutor(64, initializer=lambda: threads.append(threading.current_thread())) as pool:
        results = list(pool.map(function, items))
    join_fully(threads)
    return results


def join_fully(threads: Iterable[threading.Thread]) -> None:
    """Waits until the threads are gone.

    Before Python 3.13 a joined thread may still be ending, for which it takes the lock of glibc's resolver. A child
    that is forked at that moment inherits the lock, and waits for ever when it looks up a name.
    """
    for thread in threads:
        thread.join()
        while Path(f"/proc/self/task/{thread.native_id}").exists():
            time.sleep(0.001)


def free_ports(count: int, private: PrivateNetwork | None = None) -> list[int]:
    """Distinct ports that are free at this moment."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(private.socket() if private else socket.socket()) for _ in range(count)]
        for candidate in sockets:
            candidate.bind(("", 0))
        return [candidate.getsockname()[1] for candidate in sockets]


def is_this_machine(host: str) -> bool:
    """Whether one of this machine's interfaces has the address."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as candidate:
            candidate.bind(address)
    except OSError:
        return False
    return True


def is_same_address(first: Task, second: Task) -> bool:
    """Whether two tasks are at one port of one host, however each spells it."""

    def spellings(host: str) -> set[object]:
        with contextlib.suppress(OSError):
            return {host, *(found[4][0] for found in socket.getaddrinfo(host, None))}
        return {host}

    return first.port == second.port and bool(spellings(first.host) & spellings(second.host))


def _bind(task: Task) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in task.host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(("", task.port))
    except OSError as error:
        bound.close()
        raise UserError(f"{task.name} cannot listen on port {task.port}: {error.strerror}") from None
    return bound


def require_free(task: Task, patience: float = 0.0) -> None:
    """Raises `UserError` if the task's port stays taken. TensorFlow would only say that its server did not start."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with contextlib.suppress(UserError), _bind(task):
            return
        time.sleep(0.1)
    _bind(task).close()


@contextlib.contextmanager
def standing_in(task: Task, firewall: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Answers probes on a task's port while its server is not running. It starts to listen inside `firewall`."""

    def answer() -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(PROBE_SECONDS)
            connection.sendall(connection.recv(len(_GREETING))[:1])

    require_free(task, patience=3)
    is_dual = socket.has_dualstack_ipv6()
    with firewall:
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        listener = socket.create_server(("", task.port), family=family, dualstack_ipv6=is_dual, reuse_port=True)
    listener.settimeout(0.05)
    with listener, children.polling(0, answer):
        yield


def prepare(task: Task, peers: Iterable[Task]) -> None:
    """What a process does before TensorFlow opens `task`'s port and calls its peers."""
    require_free(task, patience=3)  # A fork of the task's earlier process may hold the port for a moment.
    _bypass_proxies(peers)
    os.environ["GRPC_FAIL_FAST"] = "use_caller"


def _bypass_proxies(tasks: Iterable[Task]) -> None:
    """Makes gRPC, and nothing else, reach these tasks directly."""
    before = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112  gRPC's spelling.
    hosts = dict.fromkeys([*filter(None, before.split(",")), *(task.host for task in tasks)])
    os.environ["no_grpc_proxy"] = ",".join(hosts)  # noqa: SIM112

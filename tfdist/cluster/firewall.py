"""Keeps other hosts away from a task that listens on the machine's network.

TensorFlow's server has no authentication and listens on every interface, whatever address it is given. Linux lets any
user attach a filter to their own socket, so the kernel drops a stranger's packets before a connection exists.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import psutil

from tfdist.cluster import network
from tfdist.cluster.network import Task
from tfdist.cluster.spec import Cluster
from tfdist.console import log
from tfdist.process import private_network
from tfdist.tensorflow_internals import REUSE_PORT

T = TypeVar("T")
Addresses = ipaddress.IPv4Network | ipaddress.IPv6Network
Instruction = tuple[int, int, int, int]  # Of classic BPF: the operation, the jumps if true and if false, a constant.

REFRESH_SECONDS = 2.0
_LOOKUPS_PER_SECOND = 10
_LOOPBACK = (ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1"))
_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
# The operations of classic BPF that the filter uses.
_LOAD_WORD, _LOAD_BYTE, _STORE, _RECALL = 0x20, 0x30, 0x02, 0x60
_AND, _SKIP, _IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF, the offset at which a filter finds a packet's IP header.
_SOURCE_WORDS = {4: range(12, 16, 4), 6: range(8, 24, 4)}  # The source address in the header, by version.
_ACCEPT, _DROP = (_RETURN, 0, 0, 2**32 - 1), (_RETURN, 0, 0, 0)


def start_server(task: Task, cluster: Cluster, start: Callable[[], T], *, warn: bool = True) -> T:
    """Calls `start`, which opens the task's port: on the private network if there is one, else behind a filter."""

    def prepared() -> T:
        network.prepare(task, [task, *cluster.servers, cluster.leader])
        with (
            contextlib.nullcontext() if private_network.is_joined() else Firewall(task, cluster.hosts).around(warn=warn)
        ):
            return start()

    return private_network.inside(prepared)


class Firewall:
    """Admits this machine and some hosts, each a name, an address or a network such as 10.0.0.0/24.

    Names are looked up again and again, since a pod's resolves only once it runs, and changes when it starts again.
    """

    def __init__(self, task: Task, hosts: Iterable[str]) -> None:
        self._task = task
        self._found: dict[str, list[Addresses]] = {host: [] for host in hosts}
        self._listeners: list[socket.socket] = []
        self._program: list[Instruction] = []
        self._has_checked_routes = False
        self._closed = threading.Event()
        self._refresher = threading.Thread(target=self._refresh_until_closed, daemon=True)

    @contextlib.contextmanager
    def around(self, *, warn: bool = True) -> Iterator[None]:
        """Filters the server that starts on the task's port inside the block, from its first moment until `close`."""
        started, failures = threading.Event(), []

        def filter_listeners(placeholders: contextlib.ExitStack, own: set[int]) -> None:
            with placeholders:
                try:
                    while True:
                        is_last_try = started.wait(0.005)
                        if found := _listeners(self._task.port) - own:
                            self._listeners = [socket.socket(fileno=os.dup(descriptor)) for descriptor in found]
                            self._attach()
                        if found or is_last_try:
                            return
                except (OSError, psutil.Error) as error:
                    failures.append(error)

        self._look_up()
        placeholders = contextlib.ExitStack()
        try:
            own = placeholders.enter_context(_holding_back(self._task.port))
        except OSError as error:
            failures.append(error)
            yield
        else:
            thread = threading.Thread(target=filter_listeners, args=(placeholders, own))
            thread.start()
            try:
                yield
            finally:
                started.set()
                network.join_fully([thread])
        port = f"port {self._task.port} ({self._task.name})"
        if self._listeners and not failures:
            self._refresher.start()
            if warn:
                log.info(
                    f"Only the cluster's hosts can reach {port}, but any user of those can run code as you through it."
                )
        elif warn:
            log.warning(f"whoever can reach {port} can run code as you. Fence it with a firewall.")

    def close(self) -> None:
        """Lets go of the port."""
        self._closed.set()
        if self._refresher.is_alive():
            network.join_fully([self._refresher])
        for listener in self._listeners:
            listener.close()

    def _refresh_until_closed(self) -> None:
        while not self._closed.wait(max(REFRESH_SECONDS, len(self._found) / _LOOKUPS_PER_SECOND)):
            self._look_up()
            with contextlib.suppress(OSError):  # The last filter stays.
                self._attach()
            self._check_routes()

    def _look_up(self) -> None:
        for host, found in zip(self._found, network.map_on_threads(_resolve, self._found), strict=True):
            if found is not None:
                self._found[host] = found

    def _listed(self) -> list[Addresses]:
        return [addresses for found in self._found.values() for addresses in found]

    def _attach(self) -> None:
        own = [item.address for items in psutil.net_if_addrs().values() for item in items if item.family in _FAMILIES]
        if (program := compile_filter([*_LOOPBACK, *map(_parse, own), *self._listed()])) != self._program:
            for listener in self._listeners:
                _set_program(listener, _SO_ATTACH_FILTER, program)
            self._program = program

    def _check_routes(self) -> None:
        """Warns if this host sends from an address that the others do not admit, as it may with two networks."""
        own, listed = self._found.get(self._task.host), self._listed()
        # Some systems give a host's own name a loopback address, which tells nothing of what the others see.
        if self._has_checked_routes or not own or any(addresses.is_loopback for addresses in own):
            return
        self._has_checked_routes = True
        for host, found in self._found.items():
            sources = [source for peer in found if peer.num_addresses == 1 and (source := _source_towards(peer))]
            if sources and not any(source in addresses for source in sources for addresses in [*listed, *_LOOPBACK]):
                log.warning(
                    f"{self._task.name} reaches {host} from {sources[0]}, which is not the address of a host "
                    f"of the cluster, so it will be shut out. Give every task --allow_hosts={sources[0]}."
                )
                return


def _parse(text: str) -> Addresses:
    return ipaddress.ip_network(text.partition("%")[0], strict=False)


def _resolve(host: str) -> list[Addresses] | None:
    """A host's addresses. None means that the name server is failing, which must not shut a known host out."""
    with contextlib.suppress(ValueError):
        return [_parse(host)]
    try:
        return [_parse(str(found[4][0])) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except UnicodeError:
        return []
    except OSError as error:
        return [] if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None


def _source_towards(peer: Addresses) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The address from which this host reaches a peer. Connecting a datagram socket finds it, and sends nothing."""
    with contextlib.suppress(OSError), socket.socket(_FAMILIES[peer.version == 6], socket.SOCK_DGRAM) as asking:
        asking.connect((str(peer.network_address), 1))
        return _parse(asking.getsockname()[0]).network_address
    return None


def compile_filter(admitted: Sequence[Addresses]) -> list[Instruction]:
    """A program that accepts a packet if its source is among those addresses."""
    program: list[Instruction] = []
    for version, offsets in _SOURCE_WORDS.items():
        section: list[Instruction] = []
        for place, offset in enumerate(offsets):
            section += [(_LOAD_WORD, 0, 0, _IP_HEADER + offset), (_STORE, 0, 0, place)]
        for addresses in ipaddress.collapse_addresses(item for item in admitted if item.version == version):  # type: ignore[type-var]
            words = (
                struct.unpack(f">{len(offsets)}I", x.packed) for x in (addresses.network_address, addresses.netmask)
            )
            test = [_ACCEPT]  # It is built from its end, so that a word which differs can jump over the rest.
            for place, (value, mask) in enumerate(zip(*words, strict=True)):
                masking = [] if mask == 2**32 - 1 else [(_AND, 0, 0, mask)]
                test = [(_RECALL, 0, 0, place), *masking, (_IF_EQUAL, 0, len(test), value), *test]
            section += test
        program += [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (_IF_EQUAL, 1, 0, version << 4)]
        program += [(_SKIP, 0, 0, len(section)), *section]
    return [*program, _DROP]


def _set_program(listener: socket.socket, option: int, program: Sequence[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    listener.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code)))


def _listeners(port: int) -> set[int]:
    connections = psutil.Process().net_connections("tcp")
    return {item.fd for item in connections if item.status == psutil.CONN_LISTEN and item.laddr[1] == port}


@contextlib.contextmanager
def _holding_back(port: int) -> Iterator[set[int]]:
    """Drops every packet for a server that starts on the port inside the block, and so has no filter yet.

    Placeholder sockets open the port first, steer every packet to themselves, and drop it. Gives their descriptors.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has socket filters")
    with contextlib.ExitStack() as stack:
        descriptors = set()
        for family in _FAMILIES[: 1 + socket.has_dualstack_ipv6()]:
            first = stack.enter_context(socket.socket(family))
            first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            if family == socket.AF_INET6:
                first.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            _set_program(first, _SO_ATTACH_FILTER, [_DROP])
            first.bind(("", port))
            first.listen()
            _set_program(first, _SO_ATTACH_REUSEPORT_CBPF, [(_RETURN, 0, 0, 0)])
            descriptors.add(first.fileno())
        os.environ[REUSE_PORT] = "true"
        stack.callback(os.environ.pop, REUSE_PORT)
        yield descriptors

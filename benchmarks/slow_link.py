"""Two hosts made of network namespaces, with a link between them that delays every packet. It needs root and iproute2.

Not every kernel has netem, so the link is this script, between two tun devices. The kernel hands it whole bursts of TCP
segments, which keeps its share of the CPU small.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections.abc import Iterator

ADDRESSES = ("192.0.2.1", "192.0.2.2")
# From linux/if_tun.h.
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x400454CA, 0x1, 0x1000, 0x4000
_TUNSETOFFLOAD, _TUN_F_CSUM, _TUN_F_TSO4 = 0x400454D0, 0x1, 0x2


@contextlib.contextmanager
def hosts(delay: float) -> Iterator[list[list[str]]]:
    """For each of `ADDRESSES`, the words that run a command on that host. A packet takes `delay` seconds."""
    names = [f"tfdist{os.getpid()}-{i}" for i in range(2)]
    prefixes = [["ip", "netns", "exec", name] for name in names]
    with contextlib.ExitStack() as stack:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        link = subprocess.Popen([*prefixes[0], sys.executable, __file__, str(delay)], stdout=subprocess.PIPE)
        stack.enter_context(link)
        stack.callback(link.kill)
        link.stdout.readline()
        subprocess.run(["ip", "-n", names[0], "link", "set", "tun1", "netns", names[1]], check=True)
        for i, name in enumerate(names):
            for command in (f"address add {ADDRESSES[i]}/24 dev tun{i}", f"link set tun{i} up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *command.split()], check=True)
        yield prefixes


def relay(delay: float) -> None:
    """Makes tun0 and tun1, and for ever writes to each what the other has sent."""
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for i, end in enumerate(ends):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", b"tun%d" % i, _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR))
        fcntl.ioctl(end, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    print(flush=True)
    under_way: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        patience = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(ends, [], [], patience)[0]:
            under_way.append((time.monotonic() + delay, ends[1 - ends.index(end)], os.read(end, 1 << 17)))
        while under_way and under_way[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # That end is not up yet.
                os.write(*under_way.popleft()[1:])


if __name__ == "__main__":
    relay(float(sys.argv[1]))

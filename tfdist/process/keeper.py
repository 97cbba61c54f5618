"""A script that makes a network namespace, and then makes sockets in it for its parent, which stays outside.

It talks over the Unix socket that is its standard input, and needs only the standard library.
"""

import ctypes
import fcntl
import os
import socket
import struct

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _make_network() -> list[str]:
    """Returns the kinds of namespace that it has made. Anyone but root needs a user namespace for the network one."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_CLONE_NEWNET) == 0:
        made = ["net"]
    elif libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) == 0:
        made = ["net", "user"]
    else:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return made


def _serve(parent: socket.socket) -> None:
    try:
        namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in _make_network()]
    except OSError as error:
        parent.send(str(error.strerror).encode())
        return
    socket.send_fds(parent, [b"."], namespaces)
    while parent.recv(1):
        with socket.socket() as made:
            socket.send_fds(parent, [b"."], [made.fileno()])


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))

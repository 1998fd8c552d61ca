"""Real TCP resets between a server's processes, with no root: a process may borrow its descendants' sockets."""

import contextlib
import ctypes
import os
import socket

import psutil

PIDFD_GETFD = 438
libc = ctypes.CDLL(None, use_errno=True)


def borrow(pid, descriptor):
    process = os.pidfd_open(pid)
    try:
        borrowed = libc.syscall(PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    if borrowed < 0:
        raise OSError(ctypes.get_errno(), "pidfd_getfd failed")
    return borrowed


def allowed(pid):
    with contextlib.suppress(OSError):
        os.close(borrow(pid, 1))
        return True
    return False


def reset_socket(descriptor):
    return libc.connect(descriptor, bytes(16), 16) == 0  # To AF_UNSPEC, which sends the peer a reset.


def reset(caller, listener, rays_too=False, status="LISTEN"):
    """Reset the connections that one process has made to another, and count them. Ray's are the IPv6 sockets.

    With the status ESTABLISHED, that includes connections to a port that has since been closed.
    """
    ports = {each.laddr.port for each in psutil.Process(listener).net_connections() if each.status == status}
    count = 0
    for each in psutil.Process(caller).net_connections():
        if each.raddr and each.raddr.port in ports and (rays_too or each.family == socket.AF_INET):
            with contextlib.suppress(OSError):  # It may have been closed since.
                borrowed = borrow(caller, each.fd)
                count += reset_socket(borrowed)
                os.close(borrowed)
    return count


def reset_all(server):
    """On every hop between the proxy and each rank 0, and Ray's own to the ranks. Returns a count for each kind."""
    cluster = server.request("/v1/cluster")[1]
    router = cluster["router"]["pid"]
    ingresses = [process.pid for process in server.named(":Ingress")]
    [proxy] = server.named("ProxyActor")
    ranks = [rank["pid"] for group in cluster["groups"] for rank in group["ranks"]]
    return {
        "router to ranks": sum(reset(router, rank, rays_too=True) for rank in ranks),
        "ingress to router": sum(reset(ingress, router) for ingress in ingresses),
        "proxy to ingress": sum(reset(proxy.pid, ingress) for ingress in ingresses),
        "standby to router": reset(cluster["router"]["standby_pid"], router),
    }

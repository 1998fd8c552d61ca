"""Machines made of network, PID and mount namespaces, each with an sshd, on a bridge that leads nowhere."""

import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
from servers import wait_for

GATEWAY, HOME = "10.99.0.1", "/mnt/home"
NOT_ISOLATED = "Run this with `make cluster-test`, which gives it a network namespace of its own."
BOOT = """
mount --bind {folder} /mnt
mount --bind /mnt/passwd /etc/passwd
mount --bind /mnt/hosts /etc/hosts
mount --bind /mnt/tmp /tmp
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mkdir /run/sshd
hostname {name}
read connected
ip link set lo up
ip address add {address}/24 dev eth0
ip link set eth0 up
ip route add default via {gateway}
/usr/sbin/sshd -f /mnt/sshd_config
exec {python} -c 'import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); signal.pause()'
"""
SSHD = "HostKey /mnt/key\nAuthorizedKeysFile /mnt/key.pub\nPermitRootLogin yes\nStrictModes no\nUseDNS no\n"


def run(command):
    subprocess.run(shlex.split(command), check=True)


def addresses():
    entries = [entry for each in psutil.net_if_addrs().values() for entry in each]
    return {entry.address for entry in entries if entry.family == socket.AF_INET}


def bring_loopback_up():
    assert addresses() <= {"127.0.0.1", GATEWAY}, NOT_ISOLATED
    run("ip link set lo up")


def make_bridge():
    assert addresses() <= {"127.0.0.1"}, NOT_ISOLATED  # Another file may have brought loopback up.
    for command in (
        "link set lo up",
        "link add hub type bridge",
        f"address add {GATEWAY}/24 dev hub",
        "link set hub up",
    ):
        run(f"ip {command}")


def borrow_libraries(environment):
    """Make an environment that imports this one's libraries, all but latentserve itself."""
    venv.create(environment, symlinks=True)
    [packages] = environment.glob("lib/*/site-packages")
    lender = Path(sysconfig.get_path("purelib"))
    (packages / "borrowed.pth").write_text(str(lender))
    (environment / "bin" / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    # uv follows no .pth file: it takes as installed what has a record in the environment itself.
    for record in lender.glob("*.dist-info"):
        if not record.name.startswith("latentserve-"):
            shutil.copytree(record, packages / record.name)


class Host:
    def __init__(self, folder, address, key):
        self.folder, self.address, self.home, self.boots = folder, address, folder / "home", 0
        (folder / "tmp").mkdir(parents=True)
        for path in (key, key.with_suffix(".pub")):
            (folder / path.name).write_bytes(path.read_bytes())
            (folder / path.name).chmod(0o600)
        users = Path("/etc/passwd").read_text().splitlines()
        (folder / "passwd").write_text("\n".join([f"root:x:0:0::{HOME}:/bin/bash", *users[1:], ""]))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} {folder.name}\n")
        (folder / "sshd_config").write_text(SSHD)
        # There is no package index here, so the environment exists already and borrows this one's libraries.
        borrow_libraries(environment := self.home / ".latentserve" / "venv")
        for name in ("ray", "serve"):
            script = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
            (environment / "bin" / name).write_text(f"#!{HOME}/.latentserve/venv/bin/python\n{script}")
            (environment / "bin" / name).chmod(0o755)
        (self.home / ".bashrc").write_text("export PIP_NO_INDEX=1 UV_NO_BUILD_ISOLATION=1 NCCL_DEBUG=WARN\n")

    def boot(self):
        values = {"name": self.folder.name, "address": self.address, "gateway": GATEWAY, "python": sys.executable}
        spaces = ["--net", "--pid", "--mount", "--uts", "--mount-proc", "--kill-child"]
        command = ["unshare", *spaces, "sh", "-ec", BOOT.format(folder=self.folder, **values)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE)
        [self.init] = wait_for(psutil.Process(self.process.pid).children)
        self.boots += 1
        self.cable, hardware = f"{self.folder.name}{self.boots}", f"02:00:00:00:00:{self.address.rpartition('.')[2]}"
        run(f"ip link add {self.cable} master hub up type veth peer name eth0 address {hardware} netns {self.init.pid}")
        self.process.stdin.write(b"yes\n")
        self.process.stdin.close()
        wait_for(self.answers)

    def answers(self):
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((self.address, 22)) == 0

    def lose(self):
        """The cable goes first, so that no connection is closed in good order."""
        if self.process.poll() is None:
            run(f"ip link delete {self.cable}")
            self.init.kill()
            self.process.wait()

    def ray_processes(self):
        names = [process.name() for process in self.init.children(recursive=True)]
        return [name for name in names if name.startswith(("ray", "gcs"))]

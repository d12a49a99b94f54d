"""Two nodes on one machine: network namespaces, each with its name, its folders and its sshd."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.ranks import CHECKOUT, run

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
LINK = "link0"
# Each node sees its own folder at the same path.
_BOOT = """
hostname "$1"
ip link set lo up
mount --bind "$2/$1" "$2/home"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/ssh_config" /etc/ssh/ssh_config
mount -t tmpfs tmpfs /run
mkdir /run/sshd
export TMPDIR=$2/home/tmp HOME=$2/keys
exec "$3" -o "AuthorizedKeysFile=$HOME/.ssh/id_ecdsa.pub" -o "SetEnv=TMPDIR=$TMPDIR"
"""


class Nodes:
    def __init__(self, top, undo):
        self._top, self._servers, self.key = top, {}, top / "keys/.ssh/id_ecdsa"
        self._spaces = {name: f"hvd-{name}-{uuid.uuid4().hex[:8]}" for name in ADDRESSES}
        for space in self._spaces.values():
            made = subprocess.run(["ip", "netns", "add", space], capture_output=True, text=True)
            if made.returncode:
                pytest.skip(f"network namespaces cannot be made: {made.stderr.strip()}")
            undo.callback(subprocess.run, ["ip", "netns", "delete", space])
        peer = ["peer", "name", LINK, "netns", self._spaces["beta"]]
        self.ip("alpha", "link", "add", LINK, "type", "veth", *peer)
        self._write_files()
        for name in ADDRESSES:
            self._boot(name, undo)

    def ip(self, node, *arguments):
        command = ["ip", "-n", self._spaces[node], *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def bytes_received(self, node):
        lines = Path(f"/proc/{self._servers[node].pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if f"{LINK}:" in line)

    def folder(self, node):
        """Where the test finds that node's project."""
        return self._top / node / "a project é"

    def copy_to_both(self, project):
        for node in ADDRESSES:
            shutil.rmtree(self.folder(node))
            shutil.copytree(project, self.folder(node))

    def switch_off(self, node):
        """Its link goes first, so that no other node hears of its end."""
        self.ip(node, "link", "set", LINK, "down")
        listing = ["ip", "netns", "pids", self._spaces[node]]
        for pid in subprocess.run(listing, check=True, capture_output=True).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def on_alpha(self):
        """Goes before a command that is to run there, in the project."""
        enter = ["nsenter", "--target", self._servers["alpha"].pid, "--net", "--uts", "--mount"]
        return [*enter, "env", "-C", self.folder("home"), f"TMPDIR={self._top}/home/tmp"]

    def launcher(self, name, slots, *options):
        """A command that starts `launch/NAME` on alpha, in its project."""
        where = ",".join(f"{node}:{slots}" for node in ADDRESSES)
        if name == "mpirun":
            where = self._top / "hostfile"
            where.write_text("".join(f"{node} slots={slots}\n" for node in ADDRESSES))
        options = "--interface", LINK, "--ssh-port", 2222, *options
        return [*self.on_alpha(), CHECKOUT / "launch" / name, *options, where]

    def _write_files(self):
        top = self._top
        self.key.parent.mkdir(parents=True)
        run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", self.key]).succeeded()
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        (top / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        ours = f"IdentityFile {self.key}\nUserKnownHostsFile /dev/null\nBatchMode yes\n"
        images = (CHECKOUT / "launch/image/ssh_config").read_text().replace("$HOME", f"{top}/keys")
        (top / "ssh_config").write_text(f"ConnectionAttempts 1\n{ours}{images}")
        (top / "home").mkdir()

    def _boot(self, name, undo):
        self.folder(name).mkdir(parents=True)
        (self._top / name / "tmp").mkdir()
        self.ip(name, "address", "add", f"{ADDRESSES[name]}/24", "dev", LINK)
        self.ip(name, "link", "set", LINK, "up")
        enter = ["ip", "netns", "exec", self._spaces[name], "unshare", "--uts", "--mount"]
        command = [
            *enter,
            "sh",
            "-ec",
            _BOOT,
            "sh",
            name,
            self._top,
            CHECKOUT / "launch/image/sshd",
        ]
        log = self._top / f"{name}.log"
        with open(log, "w") as file:
            self._servers[name] = server = subprocess.Popen(command, stderr=file)
        undo.callback(server.wait)
        undo.callback(server.terminate)
        while "Server listening" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)


@contextlib.contextmanager
def two_nodes(top):
    if os.geteuid():
        pytest.skip("only root can make network namespaces")
    for tool, package in {"ip": "iproute2", "/usr/sbin/sshd": "openssh-server"}.items():
        if not shutil.which(tool):
            pytest.skip(f"two nodes need the package {package}")
    with contextlib.ExitStack() as undo:
        yield Nodes(top, undo)


def assert_same_h5(first, second, tolerance=1e-5):
    with h5py.File(first) as one, h5py.File(second) as other:
        names = []
        one.visit(names.append)
        names = [name for name in names if isinstance(one[name], h5py.Dataset)]
        assert names
        for name in names:
            # assert_allclose takes two NaNs, or two infinities, to be equal.
            assert np.isfinite(one[name][()]).all(), f"{name} is not finite"
            np.testing.assert_allclose(one[name][()], other[name][()], 0, tolerance, err_msg=name)

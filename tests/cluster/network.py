"""Hosts as network namespaces on a bridge, which has no way out of this machine or into it."""

import json
import os
import subprocess
import uuid
from contextlib import ExitStack

import pytest

from tests.conftest import Ran
from tests.services import program


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        if os.geteuid():
            pytest.skip("network namespaces need root")
        self._prefix, self.addresses = f"lifestream-{uuid.uuid4().hex[:8]}-", {}
        self._add("hub")
        self._ip("hub", "link", "add", "bridge", "up", "type", "bridge")

    def host(self, name):
        """Add a host, and give the prefix that runs a command on it."""
        self._add(name)
        self.addresses[name] = address = f"10.77.0.{len(self.addresses) + 1}"
        peer = "peer", "name", "eth0", "netns", self._prefix + name
        self._ip("hub", "link", "add", "name", name, "up", "type", "veth", *peer)
        self.plug(name)
        self._ip(name, "address", "add", f"{address}/24", "dev", "eth0")
        self._ip(name, "link", "set", "eth0", "up")
        return [program("ip"), "netns", "exec", self._prefix + name]

    def plug(self, name):
        self._ip("hub", "link", "set", "dev", name, "master", "bridge")

    def cut(self, name):
        """Packets vanish, and neither side is told."""
        self._ip("hub", "link", "set", "dev", name, "nomaster")

    def sent_by(self, name):
        (link,) = json.loads(self._ip(name, "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]

    def _add(self, name):
        subprocess.run([program("ip"), "netns", "add", self._prefix + name], check=True)
        self.callback(subprocess.run, [program("ip"), "netns", "delete", self._prefix + name])
        self._ip(name, "link", "set", "lo", "up")

    def _ip(self, host, *arguments):
        return subprocess.check_output([program("ip"), "-n", self._prefix + host, *arguments])


def runner(within, env=None, cwd=None):
    """A function that runs a command after this prefix, and gives what the `cli` fixture does."""

    def run(*command):
        done = subprocess.run(
            [*within, *map(str, command)],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {}),
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    return run


def copy(run, source, target):
    """Copy one file into S3 or out of it, from the host and with the credentials of `run`."""
    script = (
        "import sys, pathlib; from obstore.store import S3Store\n"
        "s3, (a, b) = S3Store('lifestream', client_options={'allow_http': True}), sys.argv[1:]\n"
        "if b[:3] == 's3:': s3.put(b.split('/', 3)[3], pathlib.Path(a))\n"
        "else: pathlib.Path(b).write_bytes(s3.get(a.split('/', 3)[3]).bytes())"
    )
    ran = run(program("python"), "-c", script, source, target)
    assert ran.code == 0, ran.err
    return target

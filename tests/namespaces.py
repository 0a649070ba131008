"""Two hosts on one machine: network namespaces joined by a cable, with no route to anywhere else."""

import contextlib
import secrets
import subprocess
from dataclasses import dataclass

import pytest


@dataclass
class Host:
    name: str
    address: str

    def command(self, command):
        return ["ip", "netns", "exec", self.name, *command]

    def ip(self, *words):
        _ip("-n", self.name, *words)


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@contextlib.contextmanager
def two_hosts():
    """Skips the test where namespaces cannot be made. Each host's end of the cable is called `cable`."""
    tag = secrets.token_hex(4)
    hosts = [Host(f"libai-{tag}-{number}", f"10.203.0.{number + 1}") for number in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                _ip("netns", "add", host.name)
                stack.callback(_ip, "netns", "delete", host.name)
            hosts[0].ip(
                "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", hosts[1].name
            )
        except FileNotFoundError:
            pytest.skip("making network namespaces needs `ip` from iproute2")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", "cable")
            host.ip("link", "set", "cable", "up")
            host.ip("link", "set", "lo", "up")
        yield hosts

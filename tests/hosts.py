"""Network namespaces as separate hosts, for tests and benchmarks. They reach each other and nothing else."""

import contextlib
import json
import subprocess
import uuid
from dataclasses import dataclass


class NoNamespaces(Exception):
    """Making them takes Linux, iproute2 and root."""


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words):
        """The arguments that run a program on this host."""
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def bytes_sent(self):
        """As the kernel counts them at the interface, with the headers of Ethernet, IP and TCP."""
        link = json.loads(_ip("-n", self.namespace, "-json", "-stats", "link", "show", "eth0"))[0]
        return link["stats64"]["tx"]["bytes"]

    def unplug(self):
        """From now on packets vanish, and no connection is closed."""
        _ip("-n", self.namespace, "link", "set", "eth0", "down")


@contextlib.contextmanager
def separate_hosts(count):
    """Hosts on one switch, which is in a namespace of its own."""
    switch = f"volnet-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with contextlib.ExitStack() as closer:
        try:
            for name in (switch, *(host.namespace for host in hosts)):
                _ip("netns", "add", name)
                closer.callback(_ip, "netns", "delete", name)
            _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
            for index, host in enumerate(hosts):
                port, inside = f"port{index}", ("-n", host.namespace)
                _ip(*inside, "link", "add", "eth0", "type", "veth", "peer", "name", port, "netns", switch)
                _ip("-n", switch, "link", "set", port, "master", "switch", "up")
                _ip(*inside, "address", "add", f"{host.address}/24", "dev", "eth0")
                _ip(*inside, "link", "set", "eth0", "up")
                _ip(*inside, "link", "set", "lo", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespaces(f"needs network namespaces: {getattr(error, 'stderr', error)}") from None
        yield hosts

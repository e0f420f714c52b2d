"""A Ray cluster of two nodes on this machine, each in namespaces of its own, joined by a veth pair.

Ray probes cloud metadata addresses when it starts, so neither node has a route to anything but the other.
"""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

HEAD, WORKER = "10.99.0.1", "10.99.0.2"
ADDRESS = f"{HEAD}:6379"
# When the first process of such a PID namespace ends, the kernel ends all the others.
_NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
SANDBOX = [*_NAMESPACES, "--map-root-user"]
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
    "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
    "HF_HUB_OFFLINE": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TMPDIR": "/dev/shm",  # each node mounts its own
}
_VETH = "ip link add name head type veth peer name worker"


def why_impossible():
    """None if this machine can make the cluster."""
    command = [*SANDBOX, "sh", "-c", f"{_VETH} && mount -t tmpfs none /dev/shm"]
    try:
        trial = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=60)
    except FileNotFoundError as error:
        return str(error)
    return trial.stderr.strip() if trial.returncode else None


class Cluster:
    """Made by the first process in `SANDBOX`, which becomes the head node."""

    def __init__(self, head_cpus, worker_cpus):
        assert os.getpid() == 1 and list(psutil.net_if_stats()) == ["lo"], "Ray may run only in the sandbox"
        holder = [*_NAMESPACES, "sh", "-c", "echo made; exec sleep infinity"]
        with (unshare := subprocess.Popen(holder, stdout=subprocess.PIPE)).stdout as lines:
            lines.readline()
        (self.worker,) = psutil.Process(unshare.pid).children()
        # Held open, as the end of the worker's network namespace would take the head's half of the veth pair along.
        os.open(f"/proc/{self.worker.pid}/ns/net", os.O_RDONLY)
        self._enter = {"head": [], "worker": ["nsenter", f"--target={self.worker.pid}", "--net", "--pid", "--mount"]}
        self._run("head", "sh", "-c", f"{_VETH} netns {self.worker.pid}")
        self._start("head", HEAD, head_cpus, "--head", "--port=6379", "--include-dashboard=false")
        self._start("worker", WORKER, worker_cpus, f"--address={ADDRESS}")

    def replicas(self):
        """The actors' processes, by node."""
        found = {"head": [], "worker": []}
        named = {
            process.pid: process
            for process in psutil.process_iter(["cmdline", "ppid"])
            if "".join(process.info["cmdline"] or []).startswith("ray::TideloopReplica")
        }
        for process in named.values():
            if process.info["ppid"] not in named:  # an actor's child has its name until it runs a program
                is_local = os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net")
                found["head" if is_local else "worker"].append(process)
        return found

    def lose_worker(self):
        self.worker.kill()

    def _start(self, node, ip, cpus, *flags):
        network = f"ip address add {ip}/30 dev {node} && ip link set {node} up && ip link set lo up"
        self._run(node, "sh", "-c", f"{network} && mount -t tmpfs none /dev/shm")
        assert [route["dst"] for route in json.loads(self._run(node, "ip", "-json", "route"))] == ["10.99.0.0/30"]
        sizes = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=100000000"]
        ray = [sys.executable, Path(sys.executable).with_name("ray")]
        self._run(node, *ray, "start", f"--node-ip-address={ip}", "--disable-usage-stats", *sizes, *flags)

    def _run(self, node, *command):
        return subprocess.run([*self._enter[node], *command], stdout=subprocess.PIPE, check=True, timeout=120).stdout

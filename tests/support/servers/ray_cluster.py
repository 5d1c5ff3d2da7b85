"""A one-node Ray cluster that listens on loopback and contacts nothing else."""

import os
import secrets
import signal
import socket
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

SCRIPTS = Path(sysconfig.get_path("scripts"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def descendants(pid):
    """Process id -> command line."""
    found = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child: Path(f"/proc/{child}/cmdline").read_text()} | descendants(child)
    return found


@contextmanager
def running(command, log, **options):
    with (
        open(log, "ab") as file,
        subprocess.Popen(command, stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            # Not `ray stop`, which ends every cluster on the machine.
            for pid in [process.pid, *descendants(process.pid)]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextmanager
def cluster(log):
    """Gives the head's process, and the environment of a program that uses the cluster."""
    # Short, because Ray puts Unix sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata addresses where it is, even with its
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        port = free_port()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise `ray start` still sends one report, to say that they are off.
            "RAY_USAGE_STATS_REPORT_URL": "",
            # On a busy machine the proxy takes longer to start than Ray allows.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
            # A dozen processes import Ray, and should not each compile it.
            "PYTHONDONTWRITEBYTECODE": "",
            # On Linux too, this makes the node's address loopback, with no search for a route.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # By default workers give way to every other process, the other tests included.
            "RAY_worker_niceness": "0",
            # Idle workers would only compete for the cores.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        command = [SCRIPTS / "ray", "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false"]
        command += ["--disable-usage-stats", "--num-cpus=2", "--num-gpus=0"]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += ["--no-monitor", "--include-log-monitor=false"]
        command += ["--dashboard-agent-listen-port=0", f"--ray-client-server-port={free_port()}"]
        with running(command, log, env=environment) as head:
            yield head, environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}

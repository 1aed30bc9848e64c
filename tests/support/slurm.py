"""A one-node Slurm, from the system's packages, that lives in one folder."""

import contextlib
import os
import secrets
import socket
import subprocess

from support.stores import free_port, wait_for

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=all Nodes=localhost Default=YES State=UP
"""


@contextlib.contextmanager
def one_node_slurm(folder, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through `make test-slurm`"
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    key, config = folder / "munge.key", folder / "slurm.conf"
    key.write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    config.write_text(_CONFIG.format(folder=folder, controller_port=free_port(), node_port=free_port()))
    monkeypatch.setenv("SLURM_CONF", str(config))
    monkeypatch.setenv("PATH", "/usr/sbin", prepend=os.pathsep)

    files = [f"--{name}={folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
    with contextlib.ExitStack() as stack:

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--key-file={key}", *files)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_for(lambda: slurm("sinfo", "--noheader", "--format=%T") == ["idle"])
        stack.callback(slurm, "scancel", "--partition=all")
        yield


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()

"""Runs a command beside a real Slurm with a daemon for each of its nodes, n01 to nNN.

    unshare --net --pid --fork --kill-child --mount-proc python3 with_slurm.py PREFIX NODES COMMAND...

Slurm listens on every address, so it needs a network of its own. Its daemons end with their process namespace.
The file `prolog` in the working directory, if there is one, is run before each task.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

prefix, count, *command = sys.argv[1:]
(plugins,) = Path(prefix).glob("usr/lib/*/slurm-wlm")
home, names = Path("slurm").resolve(), [f"n{number:02}" for number in range(1, int(count) + 1)]
assert os.getpid() == 1, "it must have namespaces of its own"
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
# With only 127.0.0.1, getaddrinfo takes the machine for one with no network.
subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
home.mkdir(exist_ok=True)
settings = f"""
ClusterName=test
SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PluginDir={plugins}
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={home}
SlurmctldPidFile={home}/controller.pid
SlurmctldLogFile={home}/controller.log
SlurmdSpoolDir={home}/%n
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
{f"TaskProlog={Path('prolog').resolve()}" if Path("prolog").exists() else ""}
"""
for port, name in enumerate(names, 7001):
    settings += f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=2\n"
(home / "slurm.conf").write_text(settings + "PartitionName=all Nodes=ALL Default=YES\n")
os.environ.update(SLURM_CONF=str(home / "slurm.conf"), PATH=f"{os.environ['PATH']}:{prefix}/usr/bin")
os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(plugins)]))
node = [f"{prefix}/usr/sbin/slurmd-wlm", "-D", "-d", f"{prefix}/usr/sbin/slurmstepd-wlm", "-N"]
for daemon in [[f"{prefix}/usr/sbin/slurmctld-wlm", "-D", "-c"], *([*node, name] for name in names)]:
    subprocess.Popen(daemon, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
deadline = time.monotonic() + 60
while subprocess.run(["sinfo", "-h", "-t", "idle", "-o", "%D"], capture_output=True).stdout.split() != [count.encode()]:
    if time.monotonic() > deadline:
        sys.exit("Slurm does not start:\n" + "".join(log.read_text()[-1000:] for log in sorted(home.glob("*.log"))[:2]))
    time.sleep(0.2)
sys.exit(subprocess.call(command))

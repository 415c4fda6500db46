#!/usr/bin/env python3
"""Runs a command beside a real Kubernetes of one node, and takes the cluster down after it.

    tests/cluster/boot.py KUBERNETES_PREFIX COMMAND...

Both live in network, mount, PID and cgroup namespaces of their own, with no route out. The command finds
kubectl and helm on its PATH, and pods reach what it serves at 10.244.0.1. It needs root.
"""

import json
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "images"))
import assemble  # noqa: E402

NODE, PODS, SERVICES = "10.244.0.1", "10.244.0.0/24", "10.96.0.0/24"
STATE = Path("/run/kubernetes")
KUBECONFIG = STATE / "kubeconfig"
CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = ["blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids"]
# The kubelet would change these for the whole machine.
SHIELDED = ["vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"]
SHIELDED += ["kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"]


def run(line: str, *more: object) -> None:
    subprocess.run([*line.split(), *map(str, more)], check=True, stdout=subprocess.DEVNULL)


def write(name: str, content: object) -> Path:
    (STATE / name).parent.mkdir(exist_ok=True)
    (STATE / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return STATE / name


def daemon(program: str, **flags: object) -> None:
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with (STATE / f"{program}.log").open("wb") as log:
        subprocess.Popen([program, *words], cwd=STATE, stdout=log, stderr=log)


def until(line: str) -> None:
    deadline = time.monotonic() + 180
    while subprocess.run(line.split(), capture_output=True, check=False).returncode:
        if time.monotonic() > deadline:
            subprocess.run(["tail", "-n", "8", *STATE.glob("*.log")], check=False)
            sys.exit(f"the cluster did not come up: `{line}` keeps failing")
        time.sleep(0.3)


def image_files(root: Path, name: str, settings: object) -> dict[str, bytes]:
    return assemble.image_files({assemble.ARCHITECTURES[platform.machine()]: root}, name, lambda _: settings)


def load_image(name: str, root: Path, **settings: object) -> None:
    """Makes a folder an image of the node's."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as tar:
        assemble.write_tar(Path(tar.name), image_files(root, name, settings))
        run("ctr --namespace k8s.io images import", tar.name)


def own_cgroups() -> None:
    """Mounted afresh, so that their root is the cgroup that this process began in."""
    is_unified = (CGROUPS / "cgroup.procs").exists()
    run("umount --recursive", CGROUPS)
    if is_unified:
        run("mount -t cgroup2 cgroups", CGROUPS)
        # A cgroup that has processes cannot hand its controllers down.
        (CGROUPS / "daemons").mkdir()
        (CGROUPS / "daemons/cgroup.procs").write_text("0")
        return
    run("mount -t tmpfs cgroups", CGROUPS)
    for controller in CONTROLLERS:
        (CGROUPS / controller).mkdir()
        run(f"mount -t cgroup -o {controller} cgroup", CGROUPS / controller)


def in_new_cgroup(command: list[str]) -> int:
    """Under cgroup v2, where the caller's own cannot hold pods."""
    group = CGROUPS / f"cluster-{os.getpid()}"
    group.mkdir()
    code = subprocess.call(["sh", "-c", f'echo 0 >{group}/cgroup.procs && exec "$@"', "sh", *command])
    subprocess.call(["find", group, "-type", "d", "-delete"])
    return code


def own_machine(disk: Path) -> None:
    run("hostname node")
    for folder in ("/run", "/var/log", "/var/lib/kubelet", "/var/lib/cni"):
        os.makedirs(folder, exist_ok=True)
        run("mount -t tmpfs state", folder)
    STATE.mkdir()
    run("mount --bind --make-shared", disk, disk)
    for setting in filter(Path.exists, (Path("/proc/sys", name) for name in SHIELDED)):
        run("mount --bind", write(f"sysctl/{setting.name}", setting.read_text()), setting)
    for line in ("link set lo up", "link add pods up type bridge", f"address add {NODE}/24 dev pods"):
        run(f"ip {line}")
    run(f"ip route add {SERVICES} dev pods")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def start_control_plane() -> None:
    key, certificate, token = STATE / "api.key", STATE / "api.crt", secrets.token_hex()
    names = f"subjectAltName=IP:{NODE},IP:10.96.0.1"
    run("openssl genrsa -out", key, 2048)
    run(
        f"openssl req -x509 -subj /CN=api -addext {names} -addext basicConstraints=CA:false -key",
        key,
        "-out",
        certificate,
    )
    write(
        KUBECONFIG.name,
        {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": f"https://{NODE}:6443", "certificate-authority": str(certificate)},
                }
            ],
            "users": [{"name": "admin", "user": {"token": token}}],
        },
    )
    etcd = "http://127.0.0.1:2379"
    daemon("etcd", listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls="http://127.0.0.1:2380")
    daemon(
        "kube-apiserver",
        etcd_servers=etcd,
        watch_cache="false",  # It would wait for notifications that this etcd is too old to send.
        advertise_address=NODE,
        service_cluster_ip_range=SERVICES,
        kubelet_preferred_address_types="InternalIP",
        tls_cert_file=certificate,
        tls_private_key_file=key,
        authorization_mode="RBAC",
        token_auth_file=write("tokens", f"{token},admin,admin,system:masters\n"),
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=certificate,
        service_account_signing_key_file=key,
    )
    until("kubectl get --raw /readyz")
    alone = {"kubeconfig": KUBECONFIG, "leader_elect": "false", "secure_port": 0}
    daemon("kube-scheduler", **alone)
    files = {"root_ca_file": certificate, "service_account_private_key_file": key}
    daemon("kube-controller-manager", **alone, **files, flex_volume_plugin_dir=STATE / "flex")
    daemon(
        "coredns",
        conf=write(
            "Corefile", f". {{\nbind {NODE}\nkubernetes cluster.local {{\nkubeconfig {KUBECONFIG} test\nttl 1\n}}\n}}"
        ),
    )


def start_runtime(prefix: Path, disk: Path) -> None:
    addresses = {"type": "host-local", "subnet": PODS, "routes": [{"dst": SERVICES}]}
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    settings = f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/sandbox:1"
        cni.bin_dir = "{prefix}/lib/cni"
        cni.conf_dir = "{STATE}/cni"
        # For a root that is itself in a container.
        disable_apparmor = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
    """
    daemon("containerd", root=disk / "containerd", config=write("containerd.toml", settings))
    until("ctr version")
    (disk / "sandbox").mkdir()
    shutil.copy("/bin/busybox", disk / "sandbox/sleep")
    load_image("localhost/sandbox:1", disk / "sandbox", Entrypoint=["/sleep", "1d"])


def start_node(disk: Path) -> None:
    untouched = {
        "conntrack_max_per_core": 0,
        "conntrack_tcp_timeout_established": 0,
        "conntrack_tcp_timeout_close_wait": 0,
    }
    daemon("kube-proxy", kubeconfig=KUBECONFIG, cluster_cidr=PODS, oom_score_adj=0, **untouched)
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": str(STATE / "flex"),
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDomain": "cluster.local",
        "clusterDNS": [NODE],
        "resolvConf": "",
        # The machine is not the node's own, so the kubelet must not manage it.
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "evictionHard": {"nodefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "failSwapOn": False,
        "oomScoreAdj": 0,
    }
    folders = {"root_dir": disk / "kubelet", "cert_dir": STATE / "kubelet"}
    daemon("kubelet", kubeconfig=KUBECONFIG, node_ip=NODE, config=write("kubelet.json", settings), **folders)
    until("kubectl wait node/node --for condition=Ready --timeout 1s")
    until("kubectl get serviceaccount default")


def main(prefix: str, *command: str) -> int:
    again = [sys.executable, "-B", __file__, prefix, *command]
    if "CLUSTER_DISK" not in os.environ:
        with tempfile.TemporaryDirectory(prefix="cluster-") as disk:
            command_line = ["env", f"CLUSTER_DISK={disk}", "unshare", "--mount", "--cgroup", *again]
            return in_new_cgroup(command_line) if (CGROUPS / "cgroup.procs").exists() else subprocess.call(command_line)
    if os.getpid() != 1:
        own_cgroups()
        # When process 1 exits, the kernel ends the cluster's processes.
        code = subprocess.call([*"unshare --net --uts --pid --mount-proc --kill-child".split(), *again])
        for pods in CGROUPS.glob("*/k8s.io"):
            subprocess.call(["find", pods, "-type", "d", "-delete"])
        return code
    os.environ.update(PATH=f"{prefix}/bin:{os.environ['PATH']}:/usr/sbin:/sbin", KUBECONFIG=str(KUBECONFIG))
    own_machine(Path(os.environ["CLUSTER_DISK"]))
    start_control_plane()
    start_runtime(Path(prefix), Path(os.environ["CLUSTER_DISK"]))
    start_node(Path(os.environ["CLUSTER_DISK"]))
    pid = os.spawnvp(os.P_NOWAIT, command[0], list(command))
    # Process 1 must reap every orphan, or pods would never end.
    while (ended := os.wait())[0] != pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)

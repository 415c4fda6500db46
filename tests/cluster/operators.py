"""Objects as operators make them, by their sources:

mpi-operator 012dae5 (pkg/controller/mpi_job_controller.go), training-operator 1.9.4 (pkg/controller.v1/pytorch/),
JobSet 08dfbdf (pkg/controllers/jobset_controller.go) and KubeRay 05c0fec (controllers/ray/common/).
"""

import copy

from kube import job, manifest, pod, variables


def owned(made, owner, **labels):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    made["metadata"]["ownerReferences"] = [{**reference, "controller": True}]
    made["metadata"]["labels"] |= labels
    return made


def prefixed(prefix, **labels):
    return {f"{prefix}/{key.replace('_', '-')}": str(value) for key, value in labels.items()}


def labelled(pod_template, labels):
    made = copy.deepcopy(pod_template)
    made.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    return made


def pod_of(pod_template, name):
    return {"apiVersion": "v1", "kind": "Pod", **pod_template, "metadata": {**pod_template["metadata"], "name": name}}


def main_container(made):
    return made["spec"]["containers"][0]


def add_variables(made, **values):
    main_container(made).setdefault("env", []).extend(variables(**values))


def add_volume(made, name, path, **source):
    made["spec"].setdefault("volumes", []).append({"name": name, **source})
    main_container(made).setdefault("volumeMounts", []).append({"name": name, "mountPath": path})


def headless_service(name, selector):
    return manifest("Service", name, spec={"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True})


def replica_labels(owner, operator, **more):
    return prefixed("training.kubeflow.org", operator_name=operator, job_name=owner["metadata"]["name"], **more)


def tf_worker(owner, index, script):
    labels = replica_labels(owner, "tfjob-controller", replica_type="worker", replica_index=index)
    return owned(pod(f"tf-worker-{index}", script), owner, **labels)


def mpi_pods(owner, launcher, worker, workers):
    """The workers directly, and the launcher through a Job."""
    name = owner["metadata"]["name"]
    made = [job(f"{name}-launcher", labelled(launcher, replica_labels(owner, "mpi-operator", job_role="launcher")))]
    for index in range(workers):
        labels = replica_labels(owner, "mpi-operator", job_role="worker", replica_index=index)
        made.append(pod_of(labelled(worker, labels), f"{name}-worker-{index}"))
        made[-1]["spec"] |= {"hostname": f"{name}-worker-{index}", "subdomain": f"{name}-worker"}
    return [owned(one, owner) for one in made]


def mpi_job_over_ssh(owner, private_key, public_key):
    """The launcher's Job, and then all else."""
    name, namespace, spec = owner["metadata"]["name"], owner["metadata"]["namespace"], owner["spec"]
    roles = spec["mpiReplicaSpecs"]
    launcher, worker = (copy.deepcopy(roles[role]["template"]) for role in ("Launcher", "Worker"))
    count, home = roles["Worker"]["replicas"], spec.get("sshAuthMountPath", "/root/.ssh")
    hosts = "".join(f"{name}-worker-{index}.{name}-worker.{namespace}.svc slots=1\n" for index in range(count))
    keys = {"id_rsa": private_key, "id_rsa.pub": public_key, "authorized_keys": public_key}
    for role, made in [("launcher", launcher), ("worker", worker)]:
        secret = {"secretName": f"{name}-ssh", "defaultMode": 0o600 if home == "/root/.ssh" else 0o644}
        add_volume(made, "ssh-auth", home, secret=secret)
        add_variables(made, K_MPI_JOB_ROLE=role)
    main_container(worker).setdefault("command", ["/usr/sbin/sshd", "-De"])
    add_volume(launcher, "mpi-job-config", "/etc/mpi", configMap={"name": f"{name}-config"})
    add_variables(
        launcher,
        OMPI_MCA_orte_keep_fqdn_hostnames="true",
        OMPI_MCA_orte_default_hostfile="/etc/mpi/hostfile",
        OMPI_MCA_plm_rsh_args="-o ConnectionAttempts=10",
        OMPI_MCA_orte_set_default_slots="1",
        NVIDIA_VISIBLE_DEVICES="",
        NVIDIA_DRIVER_CAPABILITIES="",
    )
    launcher["spec"] |= {"hostname": f"{name}-launcher", "subdomain": f"{name}-worker"}
    first, *workers = mpi_pods(owner, launcher, worker, count)
    service = headless_service(f"{name}-worker", replica_labels(owner, "mpi-operator"))
    files = (
        manifest("Secret", f"{name}-ssh", stringData=keys),
        manifest("ConfigMap", f"{name}-config", data={"hostfile": hosts}),
    )
    return first, service, *files, *workers


def elastic_pytorch_worker(owner, index):
    """A worker's pod, and its Service."""
    name, policy = owner["metadata"]["name"], owner["spec"]["elasticPolicy"]
    labels = replica_labels(owner, "pytorchjob-controller", replica_type="worker", replica_index=index)
    made = labelled(owner["spec"]["pytorchReplicaSpecs"]["Worker"]["template"], labels)
    add_variables(
        made,
        PYTHONUNBUFFERED="1",
        PET_RDZV_BACKEND=policy["rdzvBackend"],
        PET_RDZV_ENDPOINT=f"{name}-worker-0:23456",
        PET_NNODES=f"{policy['minReplicas']}:{policy['maxReplicas']}",
        PET_MAX_RESTARTS=str(policy["maxRestarts"]),
    )
    return owned(pod_of(made, f"{name}-worker-{index}"), owner), headless_service(f"{name}-worker-{index}", labels)


def job_of_set(owner, restarts):
    """The Job of its one replicated job. A restart deletes it and makes it again."""
    name, (replicated,) = owner["metadata"]["name"], owner["spec"]["replicatedJobs"]
    labels = prefixed(
        "jobset.sigs.k8s.io",
        jobset_name=name,
        jobset_uid=owner["metadata"]["uid"],
        replicatedjob_name=replicated["name"],
        replicatedjob_replicas=1,
        job_index=0,
        job_global_index=0,
        restart_attempt=restarts,
    )
    spec = dict(replicated["template"]["spec"])
    made = labelled(spec.pop("template"), labels)
    made["metadata"]["annotations"] |= labels
    made["spec"]["subdomain"] = name
    child = job(f"{name}-{replicated['name']}-0", made, **spec, suspend=owner["spec"].get("suspend", False))
    return owned(child, owner, **labels)


def ray_cluster_pods(cluster):
    """The head's Service, the head and a worker. The operator adds --block, and wraps `ray start` in a shell."""
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    (workers,), host = spec["workerGroupSpecs"], f"{name}-head-svc.{cluster['metadata']['namespace']}.svc.cluster.local"
    nodes = [
        ("head", "headgroup", spec["headGroupSpec"], "--head --dashboard-host=0.0.0.0"),
        ("worker", workers["groupName"], workers, f"--address={host}:6379"),
    ]
    made = [headless_service(f"{name}-head-svc", prefixed("ray.io", cluster=name, node_type="head"))]
    for kind, group, described, flags in nodes:
        labels = prefixed("ray.io", cluster=name, node_type=kind, group=group, is_ray_node="yes")
        node = labelled(described["template"], labels)
        own = " ".join(f"--{key}={value}" for key, value in described["rayStartParams"].items())
        script = f"ulimit -n 65536; ray start {flags} {own} --block --metrics-export-port=8080"
        main_container(node).update(command=["/bin/bash", "-c", "--"], args=[script])
        add_volume(node, "shared-mem", "/dev/shm", emptyDir={"medium": "Memory"})
        made.append(owned(pod_of(node, f"{name}-{kind}"), cluster))
    return made


def ray_submitter(owner, cluster):
    name, at = owner["metadata"]["name"], f"--address http://{cluster['metadata']['name']}-head-svc:8265"
    labels = prefixed("ray.io", originated_from_cr_name=name, originated_from_crd="RayJob")
    made = labelled(owner["spec"]["submitterPodTemplate"], labels)
    script = (
        f"if ! ray job status {at} {name} >/dev/null 2>&1 ; "
        f"then ray job submit {at} --no-wait --submission-id {name} -- {owner['spec']['entrypoint']} ; fi ; "
        f"ray job logs {at} --follow {name}"
    )
    main_container(made).update(command=["/bin/bash", "-ce", "--"], args=[script])
    add_variables(made, PYTHONUNBUFFERED="1")
    return owned(job(name, made), owner, **labels)

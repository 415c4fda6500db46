"""Pods as operators make them."""

from kube import job, pod


def owned(made, owner, **labels):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    made["metadata"]["ownerReferences"] = [{**reference, "controller": True}]
    made["metadata"]["labels"] |= labels
    return made


def tf_worker(owner, index, script):
    labels = {"operator-name": "tfjob-controller", "job-name": "tf", "replica-type": "worker", "replica-index": index}
    labels = {f"training.kubeflow.org/{key}": str(value) for key, value in labels.items()}
    return owned(pod(f"tf-worker-{index}", script), owner, **labels)


def mpi_pods(owner, launcher, worker, workers):
    """As mpi-operator makes them: the workers directly, and the launcher through a Job."""
    name = owner["metadata"]["name"]

    def labelled(pod_template, role, **more):
        labels = {"operator-name": "mpi-operator", "job-name": name, "job-role": role, **more}
        labels = {f"training.kubeflow.org/{key}": value for key, value in labels.items()}
        metadata = pod_template.get("metadata", {})
        return {**pod_template, "metadata": {**metadata, "labels": metadata.get("labels", {}) | labels}}

    made = [job(f"{name}-launcher", labelled(launcher, "launcher"))]
    for index in range(workers):
        made.append({"apiVersion": "v1", "kind": "Pod", **labelled(worker, "worker", **{"replica-index": str(index)})})
        made[-1]["metadata"]["name"] = f"{name}-worker-{index}"
    return [owned(one, owner) for one in made]

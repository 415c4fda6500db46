# yaml-language-server: $schema=../kubernetes/benchmark.schema.json
#
# Accepts a cluster: an all-reduce on each pair of GPU nodes, slowest pair first. It needs mpi-operator,
# and an image with sshd, Open MPI and nccl-tests built with MPI=1 on its PATH.
#
#   trainmeter submit -f examples/nccl-tests.yaml --image IMAGE
apiVersion: trainmeter.dev/v1
kind: Benchmark
name: all-reduce
nodes:
  each: pair
concurrency: 16
timeout: 10m
template:
  apiVersion: kubeflow.org/v2beta1
  kind: MPIJob
  spec:
    slotsPerWorker: 8
    runPolicy:
      backoffLimit: 2
      cleanPodPolicy: Running
    mpiReplicaSpecs:
      Launcher:
        replicas: 1
        template:
          spec:
            containers:
              - name: launcher
                image: nccl-tests
                command: [mpirun, --allow-run-as-root, --bind-to, none, -x, LD_LIBRARY_PATH, -x, PATH, -x, NCCL_DEBUG=INFO]
                args: [all_reduce_perf, -b, 512M, -e, 8G, -f, "2", -g, "1"]
      Worker:
        replicas: 2
        template:
          spec:
            containers:
              - name: worker
                image: nccl-tests
                resources:
                  limits:
                    nvidia.com/gpu: 8
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

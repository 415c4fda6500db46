# tf_cnn_benchmarks under Horovod, on two nodes. It needs mpi-operator.
#
#   trainmeter submit -f examples/mpijob.yaml
#
# With the webhook, `kubectl apply -f` measures it too.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: resnet50
spec:
  slotsPerWorker: 8
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        metadata: &measured
          labels:
            trainmeter.dev/inject: "true"
        spec:
          containers:
            - name: launcher
              image: &image mpioperator/tensorflow-benchmarks:latest
              command: [mpirun, --allow-run-as-root, --bind-to, none, -x, LD_LIBRARY_PATH, -x, PATH, -x, NCCL_DEBUG=INFO]
              args:
                - python
                - scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py
                - --model=resnet50
                - --batch_size=128
                - --num_batches=500
                - --variable_update=horovod
    Worker:
      replicas: 2
      template:
        metadata: *measured
        spec:
          containers:
            - name: worker
              image: *image
              resources:
                limits:
                  nvidia.com/gpu: 8

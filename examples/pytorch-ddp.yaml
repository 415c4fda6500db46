# yaml-language-server: $schema=../kubernetes/benchmark.schema.json
#
# PyTorch DDP on one node and on two, with synthetic data. It needs no operator.
#
#   trainmeter submit -f examples/pytorch-ddp.yaml
apiVersion: trainmeter.dev/v1
kind: Benchmark
name: ddp
matrix:
  nodes: [1, 2]
  batch: [64, 256]
repeats: 2
timeout: 15m
template:
  - apiVersion: v1
    kind: Service
    metadata:
      name: ${{ job }}
    spec:
      clusterIP: None
      selector:
        job-name: ${{ job }}
  - apiVersion: batch/v1
    kind: Job
    spec:
      completionMode: Indexed
      completions: ${{ nodes }}
      parallelism: ${{ nodes }}
      backoffLimit: 0
      template:
        spec:
          subdomain: ${{ job }}
          restartPolicy: Never
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime
              command:
                - torchrun
                - --nnodes=${{ nodes }}
                - --nproc-per-node=auto
                - --node-rank=$(JOB_COMPLETION_INDEX)
                - --master-addr=${{ job }}-0.${{ job }}
                - /code/ddp.py
                - ${{ batch }}
              env:
                # Kubernetes sets it too, but only one that is listed can be used above.
                - name: JOB_COMPLETION_INDEX
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: code, mountPath: /code}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: code, configMap: {name: ddp-code}}
            - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ddp-code
data:
  ddp.py: |
    import json, os, sys, time
    import torch, torch.distributed as dist

    has_gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    width, steps, batch = (8192 if has_gpus else 64), 300, int(sys.argv[1])
    dist.init_process_group("nccl" if has_gpus else "gloo")
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8))).to(device)
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(batch, width, device=device)

    with open(os.environ.get("TRAINMETER_EVENTS", os.devnull), "a", buffering=1) as events:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            print(json.dumps({"step": step, "samples": batch * dist.get_world_size(), "loss": loss.item()}), file=events)
    dist.destroy_process_group()
    # Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
    time.sleep(0.2)

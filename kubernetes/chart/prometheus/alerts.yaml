# Prometheus rules. Every replica reports every run, so each rule takes the maximum.
groups:
  - name: trainmeter
    rules:
      - alert: TrainingJobHangs
        expr: max by (run, name, run_namespace) (trainmeter_run_findings{kind="hang"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has stopped making steps, and still holds its GPUs"
          description: "`trainmeter show {{ $labels.run }}` has its last output and the odd GPU out."
      - alert: TrainingLossIsNotFinite
        expr: max by (run, name, run_namespace) (trainmeter_run_findings{kind="nan_loss"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} trains on with a loss that is not a finite number"
      - alert: TrainingHardwareIsFaulty
        expr: max by (run, name, run_namespace, kind) (trainmeter_run_findings{kind=~"gpu_lost|slow_gpu|xid|ecc|nvlink_down|network_errors"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has a finding of the kind {{ $labels.kind }}"
      - alert: TrainingPodsAreNotMeasured
        expr: max by (pod_namespace) (trainmeter_unmeasured_pods) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pods in {{ $labels.pod_namespace }} should have an agent, and have none"
          description: "`kubectl get events -n {{ $labels.pod_namespace }} --field-selector reason=NotMeasured` says why."
      # Without these two, a hang would reach nobody.
      - alert: TrainmeterIsDown
        expr: absent(trainmeter_store_up == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No collector is scraped that can read its store
      - alert: TrainmeterCannotStore
        expr: sum(increase(trainmeter_collector_store_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A collector cannot write to its store, so records wait in the agents' spools

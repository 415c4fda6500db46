image:
  # Where you have pushed trainmeter-agent and trainmeter-collector.
  registry: localhost
  # Empty for the chart's version.
  tag: ""
  # Those that you have pushed, such as [amd64, arm64]. Empty for those that the images were assembled with.
  architectures: []
  pullPolicy: IfNotPresent
  # Names of Secrets. Measured pods use them too, so each job's namespace needs a copy.
  pullSecrets: []

# False makes no cluster-scoped object: no webhook, and a token in a Secret. Jobs go through `trainmeter inject`.
clusterScoped: true

store:
  # volume, s3, gcs or azure
  kind: volume
  # With kind volume, one of these copies each run to that cloud's url when it has ended.
  archiveToS3: false
  archiveToGcs: false
  archiveToAzure: false

volume:
  # A claim of your own, a new claim on this NFS export, or with neither a new ordinary claim.
  existingClaim: ""
  nfs:
    server: ""
    path: /
    mountOptions: []
  size: 50Gi
  # Empty for the cluster's default.
  storageClass: ""
  # Several replicas need ReadWriteMany, which NFS always has.
  accessMode: ReadWriteOnce
  # The store's folder in the volume.
  folder: experiments

s3:
  # s3://BUCKET/PREFIX
  url: ""
  region: us-east-1
  endpoint: ""
  # secret, or role for IRSA or EKS Pod Identity on collector.serviceAccount.
  credentials: secret
  secret:
    name: aws-secret
    accessKeyIdKey: AWS_ACCESS_KEY_ID
    secretAccessKeyKey: AWS_SECRET_ACCESS_KEY
  # PEM, for an endpoint with a private CA.
  ca: ""

gcs:
  # gs://BUCKET/PREFIX
  url: ""
  # workloadIdentity for that of collector.serviceAccount, or secret for a service account's key.
  credentials: workloadIdentity
  secret:
    name: gcs-secret
    key: key.json

azure:
  # az://CONTAINER/PREFIX
  url: ""
  account: ""
  # Empty for Azure's public cloud.
  endpoint: ""
  # workloadIdentity with the clientId of a managed identity, or secret for the account's key.
  credentials: workloadIdentity
  clientId: ""
  secret:
    name: azure-secret
    key: AZURE_STORAGE_KEY

notify:
  # A Secret whose key `url` is a webhook, such as Slack's. It is told when a run fails, hangs, goes NaN or has faulty hardware.
  secret: ""
  # Where people reach the collector's pages, for the link. Empty for its Service.
  pagesUrl: ""

mlflow:
  # Each run is sent to this server when it has ended.
  trackingUri: ""
  experiment: trainmeter
  # A Secret with MLFLOW_TRACKING_TOKEN, or with MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.
  secret: ""

collector:
  # Null for two where the store can be shared, so that one is always up, and else one.
  replicas: null
  lease: 2m
  # Without clusterScoped: more kinds of job that it may read, such as mpijobs.kubeflow.org. You must be able to yourself.
  readJobs: []
  serviceAccount:
    annotations: {}
  # Such as AWS_SSE_KMS_KEY_ID.
  env: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

webhook:
  enabled: true
  replicas: 2
  # Lets it read Secrets in every namespace, to find the entry points of private images.
  readPullSecrets: false
  # HOST:PORT of registries that speak plain HTTP.
  insecureRegistries: []
  # Pods there are never injected.
  excludeNamespaces: [kube-system]
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}

agent:
  # Null for wherever the cluster has native sidecars, which is from 1.29.
  sidecar: null
  # The request and the limit of each added container.
  cpu: 200m
  memory: 128Mi

auth:
  enabled: true
  # A Secret whose key `tokens` has more tokens, as for `collector --token-file`.
  # Without clusterScoped it replaces the chart's, and its key `token` is the one that jobs use.
  tokensSecret: ""
  # Who may reach the collector through the API server. They still need a token for a namespace's runs.
  userGroups: ["system:authenticated"]

prometheus:
  # A ServiceMonitor and the alert rules, for the Prometheus Operator.
  enabled: false
  # Those by which your Prometheus selects them.
  labels: {}
  # A Secret whose key `token` is also in auth.tokensSecret, with no namespace, so that it sees every run.
  tokenSecret: ""

grafana:
  # The dashboard, as a ConfigMap with the label by which Grafana's sidecar finds it.
  enabled: false
  labels: {grafana_dashboard: "1"}

tls:
  # The chart makes a CA and a certificate that last ten years, unless cert-manager is to.
  certManager: false

# For the collector's and the webhook's pods. On OpenShift, set the three numbers to null.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
nodeSelector: {}
tolerations: []

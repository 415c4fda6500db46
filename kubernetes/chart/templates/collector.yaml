{{- $name := include "name" . }}
{{- $onVolume := eq .Values.store.kind "volume" }}
{{- $cloud := include "cloud" . }}
{{- $bucket := ternary (dict) (get .Values $cloud) (empty $cloud) }}
{{- $hasGoogleKey := and (eq $cloud "gcs") (eq .Values.gcs.credentials "secret") }}
{{- $isShared := or (not $onVolume) .Values.volume.nfs.server (eq .Values.volume.accessMode "ReadWriteMany") }}
{{- $replicas := ternary (ternary 1 2 (not $isShared)) .Values.collector.replicas (kindIs "invalid" .Values.collector.replicas) }}
{{- $tokens := ternary (printf "%s-token" $name) .Values.auth.tokensSecret (and (empty .Values.auth.tokensSecret) (not .Values.clusterScoped)) }}
{{- if and (eq $cloud "azure") (not .Values.azure.account) }}
{{- fail "azure.account must name the storage account" }}
{{- else if and (include "hasAzureIdentity" .) (not .Values.azure.clientId) }}
{{- fail "azure.clientId must name the managed identity, unless azure.credentials=secret" }}
{{- else if and (gt (int $replicas) 1) (not $isShared) }}
{{- fail "several replicas need a bucket, volume.nfs or volume.accessMode=ReadWriteMany" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" (list . "collector") | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  strategy:
    type: {{ if $isShared }}RollingUpdate{{ else }}Recreate{{ end }}
    rollingUpdate: {{ if $isShared }}{maxUnavailable: 0, maxSurge: 1}{{ else }}null{{ end }}
  selector:
    matchLabels:
      {{- include "selector" (list . "collector") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "selector" (list . "collector") | nindent 8 }}
        {{- if include "hasAzureIdentity" . }}
        azure.workload.identity/use: "true"
        {{- end }}
      annotations:
        traffic.sidecar.istio.io/excludeInboundPorts: "7447,8443"
    spec:
      {{- include "pod" (list . "collector") | nindent 6 }}
      # Its Service's variables would begin with TRAINMETER_.
      enableServiceLinks: false
      containers:
        - name: collector
          {{- include "container" . | nindent 10 }}
          args:
            - collector
            {{- if and $onVolume $cloud }}
            - --archive-to={{ $bucket.url }}
            {{- end }}
            {{- if and (eq $cloud "gcs") (not $hasGoogleKey) }}
            # GKE gives a pod its identity through the metadata server.
            - --instance-credentials
            {{- end }}
            {{- if .Values.mlflow.trackingUri }}
            - --export-to=mlflow
            {{- end }}
            - --listen=:7447
            # Firewalls that let the API server reach the webhook let it reach this port too.
            - --http=:8443
            - --lease={{ .Values.collector.lease }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --tls-ca=/tls/ca.crt
            - --kubernetes
            {{- if not .Values.auth.enabled }}
            - --insecure
            {{- else if .Values.clusterScoped }}
            - --token-review
            {{- end }}
            {{- if and .Values.auth.enabled $tokens }}
            - --token-file=/tokens/tokens
            {{- end }}
          env:
            {{- if eq $cloud "s3" }}
            - {name: AWS_REGION, value: {{ quote .Values.s3.region }}}
            - {name: AWS_ENDPOINT_URL, value: {{ quote .Values.s3.endpoint }}}
            {{- if .Values.s3.ca }}
            - {name: AWS_CA_BUNDLE, value: /s3/ca.crt}
            {{- end }}
            {{- if eq .Values.s3.credentials "secret" }}
            {{- with .Values.s3.secret }}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: {{ quote .name }}, key: {{ quote .accessKeyIdKey }}}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: {{ quote .name }}, key: {{ quote .secretAccessKeyKey }}}}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if $hasGoogleKey }}
            - {name: GOOGLE_APPLICATION_CREDENTIALS, value: /gcs/{{ .Values.gcs.secret.key }}}
            {{- end }}
            {{- if eq $cloud "azure" }}
            - {name: AZURE_STORAGE_ACCOUNT, value: {{ quote .Values.azure.account }}}
            - {name: AZURE_STORAGE_ENDPOINT, value: {{ quote .Values.azure.endpoint }}}
            {{- if eq .Values.azure.credentials "secret" }}
            - name: AZURE_STORAGE_KEY
              valueFrom: {secretKeyRef: {{ toJson .Values.azure.secret }}}
            {{- end }}
            {{- end }}
            {{- if .Values.notify.secret }}
            - name: TRAINMETER_WEBHOOK_URL
              valueFrom: {secretKeyRef: {name: {{ quote .Values.notify.secret }}, key: url}}
            - name: TRAINMETER_PAGES_URL
              value: {{ .Values.notify.pagesUrl | default (printf "https://%s:7448" (include "host" (list . "collector"))) | quote }}
            {{- end }}
            {{- if .Values.mlflow.trackingUri }}
            - {name: MLFLOW_TRACKING_URI, value: {{ quote .Values.mlflow.trackingUri }}}
            - {name: MLFLOW_EXPERIMENT_NAME, value: {{ quote .Values.mlflow.experiment }}}
            {{- end }}
            {{- range $name, $value := .Values.collector.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
            - {name: TRAINMETER_STORE, value: "{{ if $onVolume }}/store/{{ .Values.volume.folder }}{{ else }}{{ $bucket.url }}{{ end }}"}
          {{- with .Values.mlflow.secret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7447}
            - {name: https, containerPort: 8443}
          resources: {{ toJson .Values.collector.resources }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- if $onVolume }}
            - {name: store, mountPath: /store}
            {{- end }}
            {{- if $tokens }}
            - {name: tokens, mountPath: /tokens, readOnly: true}
            {{- end }}
            {{- if .Values.s3.ca }}
            - {name: s3, mountPath: /s3, readOnly: true}
            {{- end }}
            {{- if $hasGoogleKey }}
            - {name: gcs, mountPath: /gcs, readOnly: true}
            {{- end }}
      volumes:
        {{- if $hasGoogleKey }}
        - {name: gcs, secret: {secretName: {{ quote .Values.gcs.secret.name }}}}
        {{- end }}
        - {name: tls, secret: {secretName: {{ $name }}-tls}}
        {{- if $onVolume }}
        - {name: store, persistentVolumeClaim: {claimName: {{ .Values.volume.existingClaim | default (printf "%s-store" $name) }}}}
        {{- end }}
        {{- if $tokens }}
        - {name: tokens, secret: {secretName: {{ $tokens }}}}
        {{- end }}
        {{- if .Values.s3.ca }}
        - {name: s3, configMap: {name: {{ $name }}-s3}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" (list . "collector") | nindent 2 }}
spec:
  selector:
    {{- include "selector" (list . "collector") | nindent 4 }}
  ports:
    - {name: tls-grpc, port: 7447, targetPort: grpc}
    - {name: https, port: 7448, targetPort: https}
---
{{ include "disruptionBudget" (list . "collector") }}
{{- if .Values.s3.ca }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "metadata" (list . "s3") | nindent 2 }}
data:
  ca.crt: {{ quote .Values.s3.ca }}
{{- end }}

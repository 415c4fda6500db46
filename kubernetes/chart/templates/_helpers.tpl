{{/* Short enough for a Service's name with our longest suffix. */}}
{{- define "name" -}}
{{ ternary .Release.Name (printf "%s-trainmeter" .Release.Name) (contains "trainmeter" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* For cluster-scoped objects, of which releases in two namespaces each have their own. */}}
{{- define "clusterName" -}}
{{ include "name" . }}-{{ .Release.Namespace }}
{{- end }}

{{/* These take (list . COMPONENT). */}}
{{- define "selector" -}}
app.kubernetes.io/name: trainmeter
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "metadata" -}}
name: {{ include "name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "selector" . | nindent 2 }}
{{- end }}

{{- define "host" -}}
{{ include "name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "image" -}}
{{- $ := first . -}}
{{ $.Values.image.registry }}/trainmeter-{{ last . }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}
{{- end }}

{{- define "pod" -}}
{{- $ := first . -}}
serviceAccountName: {{ include "name" $ }}-{{ last . }}
securityContext:
  {{- merge (dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") "fsGroupChangePolicy" "OnRootMismatch") $.Values.podSecurityContext | toYaml | nindent 2 }}
nodeSelector: {{ toJson $.Values.nodeSelector }}
{{- with $.Values.image.architectures }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/arch, operator: In, values: {{ toJson . }}}]
{{- end }}
tolerations: {{ toJson $.Values.tolerations }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "selector" . | nindent 8 }}
{{- end }}

{{- define "container" -}}
image: {{ include "image" (list . "collector") }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  httpGet: {path: /healthz, port: https, scheme: HTTPS}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /healthz, port: https, scheme: HTTPS}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: https, scheme: HTTPS}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* One replica must not hold up a node's drain. */}}
{{- define "disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
{{- end }}

{{- define "hasWebhook" -}}
{{ if and .Values.clusterScoped .Values.webhook.enabled }}true{{ end }}
{{- end }}

{{- define "hasSidecar" -}}
{{- $isPossible := semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version -}}
{{ if ternary $isPossible .Values.agent.sidecar (kindIs "invalid" .Values.agent.sidecar) }}true{{ end }}
{{- end }}

{{- define "hasOwnToken" -}}
{{ if and .Values.auth.enabled (not .Values.clusterScoped) }}true{{ end }}
{{- end }}

{{/* What lies between a pod and the top of its job. */}}
{{- define "readJobs" -}}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [batch], resources: [jobs], verbs: [get]}
{{- if .Values.clusterScoped }}
- {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
- {apiGroups: [kubeflow.org], resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs], verbs: [get]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get]}
- {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [get]}
{{- else }}
{{- range .Values.collector.readJobs }}
- {apiGroups: [{{ regexFind "\\..*" . | trimPrefix "." }}], resources: [{{ regexFind "^[^.]*" . }}], verbs: [get]}
{{- end }}
{{- end }}
{{- end }}

{{/* The cloud that has the store or its archive, if any: s3, gcs or azure. */}}
{{- define "cloud" -}}
{{- $flags := dict "s3" "archiveToS3" "gcs" "archiveToGcs" "azure" "archiveToAzure" }}
{{- $used := list }}
{{- range $cloud, $flag := $flags }}
{{- $archives := get $.Values.store $flag }}
{{- $isUsed := or $archives (eq $.Values.store.kind $cloud) }}
{{- $url := (get $.Values $cloud).url }}
{{- if and $isUsed (not $url) }}
{{- fail (printf "%s.url is needed for store.kind=%s and for store.%s" $cloud $cloud $flag) }}
{{- else if and $url (not $isUsed) }}
{{- fail (printf "%s.url would not be used; set store.kind=%s or store.%s=true" $cloud $cloud $flag) }}
{{- else if and $archives (ne $.Values.store.kind "volume") }}
{{- fail (printf "store.%s copies from a volume; with store.kind=%s the runs are in a bucket already" $flag $.Values.store.kind) }}
{{- else if $isUsed }}
{{- $used = append $used $cloud }}
{{- end }}
{{- end }}
{{- if gt (len $used) 1 }}
{{- fail "a collector has one archive; set only one store.archiveTo… to true" }}
{{- end }}
{{- join "" $used }}
{{- end }}

{{/* Whether the collector reaches Azure with a workload identity. */}}
{{- define "hasAzureIdentity" -}}
{{- if and (eq (include "cloud" .) "azure") (eq .Values.azure.credentials "workloadIdentity") }}true{{ end }}
{{- end }}

{{- $role := ternary "ClusterRole" "Role" .Values.clusterScoped }}
{{- range $component := compact (list "collector" (ternary "webhook" "" (not (empty (include "hasWebhook" .))))) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "metadata" (list $ $component) | nindent 2 }}
  {{- if eq $component "collector" }}
  {{- $identity := ternary (dict) (dict "azure.workload.identity/client-id" $.Values.azure.clientId) (empty (include "hasAzureIdentity" $)) }}
  annotations: {{ toJson (merge $identity $.Values.collector.serviceAccount.annotations) }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: {{ include "clusterName" $ }}-{{ $component }}
  {{- if not $.Values.clusterScoped }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
rules:
  {{- include "readJobs" $ | nindent 2 }}
  {{- if eq $component "webhook" }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # To leave alone a pod that may run where the agent's image does not.
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  {{- if $.Values.webhook.readPullSecrets }}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  {{- end }}
  {{- else if $.Values.clusterScoped }}
  # To find the pods that have no agent, and to say so.
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if $.Values.auth.enabled }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: {{ include "clusterName" $ }}-{{ $component }}
  {{- if not $.Values.clusterScoped }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ include "clusterName" $ }}-{{ $component }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "name" $ }}-{{ $component }}, namespace: {{ $.Release.Namespace }}}
{{- end }}

{{- /* How `trainmeter submit` and the commands that read results find the collector. It checks their tokens itself. */}}
{{- $name := include "name" . }}
{{- $settings := dict
  "service" (printf "%s-collector" $name)
  "agentImage" (include "image" (list . "agent"))
  "collectorImage" (include "image" (list . "collector"))
  "architectures" (.Values.image.architectures | default list)
  "pullPolicy" .Values.image.pullPolicy
  "pullSecrets" .Values.image.pullSecrets
  "needsToken" .Values.auth.enabled
  "hasWebhook" (not (empty (include "hasWebhook" .)))
  "sidecar" (not (empty (include "hasSidecar" .)))
  "cpu" (toString .Values.agent.cpu)
  "memory" (toString .Values.agent.memory)
}}
{{- if include "hasOwnToken" . }}
{{- $_ := set $settings "tokenSecret" (.Values.auth.tokensSecret | default (printf "%s-token" $name)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: trainmeter-settings
  namespace: {{ .Release.Namespace }}
data:
  clusterScoped: {{ quote .Values.clusterScoped }}
  settings.json: {{ toJson $settings | quote }}
{{- if and .Values.clusterScoped .Values.auth.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "metadata" (list . "users") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [trainmeter-settings], verbs: [get]}
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:{{ $name }}-collector:https"], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "metadata" (list . "users") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-users}
subjects:
  {{- range .Values.auth.userGroups }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}

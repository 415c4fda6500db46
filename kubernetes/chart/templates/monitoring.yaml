{{- if .Values.prometheus.enabled }}
{{- if and .Values.auth.enabled (not .Values.prometheus.tokenSecret) }}
{{- fail "prometheus.tokenSecret must name a Secret whose key `token` is also in auth.tokensSecret" }}
{{- end }}
{{- $metadata := include "metadata" (list . "collector") | fromYaml | merge (dict "labels" .Values.prometheus.labels) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      {{- include "selector" (list . "collector") | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      tlsConfig:
        serverName: {{ include "host" (list . "collector") }}
        ca: {secret: {name: {{ include "name" . }}-tls, key: ca.crt}}
      {{- if .Values.auth.enabled }}
      authorization: {credentials: {name: {{ .Values.prometheus.tokenSecret }}, key: token}}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{ .Files.Get "prometheus/alerts.yaml" | fromYaml | toJson }}
{{- end }}
{{- if .Values.grafana.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ include "metadata" (list . "dashboard") | fromYaml | merge (dict "labels" (deepCopy .Values.grafana.labels)) | toJson }}
data:
  trainmeter.json: {{ .Files.Get "grafana/dashboard.json" | quote }}
{{- end }}

{{- if include "hasWebhook" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels:
      {{- include "selector" (list . "webhook") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "selector" (list . "webhook") | nindent 8 }}
      annotations:
        traffic.sidecar.istio.io/excludeInboundPorts: "8443"
    spec:
      {{- include "pod" (list . "webhook") | nindent 6 }}
      enableServiceLinks: false
      containers:
        - name: webhook
          {{- include "container" . | nindent 10 }}
          args:
            - webhook
            - --listen=:8443
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --collector=https://{{ include "host" (list . "collector") }}:7447
            - --ca-file=/tls/ca.crt
            - --image={{ include "image" (list . "agent") }}
            {{- with .Values.image.architectures }}
            - --architectures={{ join "," . }}
            {{- end }}
            - --pull-policy={{ .Values.image.pullPolicy }}
            - --cpu={{ .Values.agent.cpu }}
            - --memory={{ .Values.agent.memory }}
            {{- range .Values.image.pullSecrets }}
            - --pull-secret={{ . }}
            {{- end }}
            {{- range .Values.webhook.insecureRegistries }}
            - --insecure-registry={{ . }}
            {{- end }}
            {{- if .Values.webhook.readPullSecrets }}
            - --read-pull-secrets
            - --caller-token-file=/caller/token
            {{- end }}
            {{- if not (include "hasSidecar" .) }}
            - --no-sidecar
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
          resources: {{ toJson .Values.webhook.resources }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- if .Values.webhook.readPullSecrets }}
            - {name: caller, mountPath: /caller, readOnly: true}
            {{- end }}
      volumes:
        - {name: tls, secret: {secretName: {{ include "name" . }}-tls}}
        {{- if .Values.webhook.readPullSecrets }}
        - {name: caller, secret: {secretName: {{ include "name" . }}-caller}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" (list . "webhook") | nindent 2 }}
spec:
  selector:
    {{- include "selector" (list . "webhook") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
{{ include "disruptionBudget" (list . "webhook") }}
{{- end }}

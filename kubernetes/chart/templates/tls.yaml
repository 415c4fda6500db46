{{- /* The webhook's registration is here too, since it must get the very CA that is made. */}}
{{- $name := include "name" . }}
{{- $hosts := list (include "host" (list . "collector")) (include "host" (list . "webhook")) "localhost" }}
{{- $secret := dict }}
{{- if .Values.tls.certManager }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "metadata" (list . "root") | nindent 2 }}
spec: {selfSigned: {}}
---
# A CA of its own, since running pods keep trusting the one that they were given.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: trainmeter CA
  duration: 87600h
  privateKey: {rotationPolicy: Never}
  secretName: {{ $name }}-ca
  issuerRef: {name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "metadata" (list . "ca") | nindent 2 }}
spec: {ca: {secretName: {{ $name }}-ca}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "metadata" (list . "tls") | nindent 2 }}
spec:
  dnsNames: {{ toJson $hosts }}
  secretName: {{ $name }}-tls
  issuerRef: {name: {{ $name }}-ca}
{{- else }}
{{- /* Running pods trust the CA that they were given, so an upgrade keeps it. */}}
{{- $secret = (lookup "v1" "Secret" .Release.Namespace (printf "%s-tls" $name)).data }}
{{- if not $secret }}
{{- $ca := genCA "trainmeter CA" 3650 }}
{{- $leaf := genSignedCert "trainmeter" nil $hosts 3650 $ca }}
{{- $secret = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "metadata" (list . "tls") | nindent 2 }}
data: {{ toJson $secret }}
{{- end }}
{{- if include "hasWebhook" . }}
{{- $secretPart := "" }}
{{- if .Values.webhook.readPullSecrets }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-caller" $name) }}
{{- $token := dig "data" "token" (randAlphaNum 48 | lower | b64enc) $earlier | b64dec }}
{{- $secretPart = printf "/%s" $token }}
---
# By this the webhook knows the API server from others who can reach it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "metadata" (list . "caller") | nindent 2 }}
data:
  token: {{ b64enc $token }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks are called in the order of these names. Istio's must find our port among those that bypass its proxy.
  name: 0-{{ include "clusterName" . }}
  {{- if .Values.tls.certManager }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}-tls
  {{- end }}
webhooks:
  {{- range $byNamespace := list false true }}
  - name: {{ ternary "by-namespace." "" $byNamespace }}inject.trainmeter.dev
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: {{ $name }}-webhook
        namespace: {{ $.Release.Namespace }}
        path: /mutate{{ ternary "-by-namespace" "" $byNamespace }}{{ $secretPart }}
      {{- if $secret }}
      caBundle: {{ get $secret "ca.crt" }}
      {{- end }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    objectSelector:
      {{- if $byNamespace }}
      matchExpressions: [{key: trainmeter.dev/inject, operator: DoesNotExist}]
      {{- else }}
      matchLabels: {trainmeter.dev/inject: "true"}
      {{- end }}
    namespaceSelector:
      {{- if $byNamespace }}
      matchLabels: {trainmeter.dev/inject: "true"}
      {{- end }}
      {{- with $.Values.webhook.excludeNamespaces }}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }}}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  {{- end }}
{{- end }}

{{- if and (eq .Values.store.kind "volume") (not .Values.volume.existingClaim) }}
{{- $nfs := .Values.volume.nfs }}
{{- if $nfs.server }}
{{- if not .Values.clusterScoped }}
{{- fail "volume.nfs makes a PersistentVolume, which is cluster-scoped; use volume.existingClaim" }}
{{- end }}
# Pod Security `restricted` refuses NFS in a pod, but not behind a claim.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ include "clusterName" . }}
spec:
  capacity: {storage: {{ .Values.volume.size }}}
  accessModes: [ReadWriteMany]
  persistentVolumeReclaimPolicy: Retain
  mountOptions: {{ toJson $nfs.mountOptions }}
  nfs: {server: {{ quote $nfs.server }}, path: {{ quote $nfs.path }}}
  claimRef: {name: {{ include "name" . }}-store, namespace: {{ .Release.Namespace }}}
---
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "metadata" (list . "store") | nindent 2 }}
  {{- if not $nfs.server }}
  annotations:
    # The results outlive the release.
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  accessModes: [{{ if $nfs.server }}ReadWriteMany{{ else }}{{ .Values.volume.accessMode }}{{ end }}]
  resources: {requests: {storage: {{ .Values.volume.size }}}}
  {{- if $nfs.server }}
  storageClassName: ""
  volumeName: {{ include "clusterName" . }}
  {{- else if .Values.volume.storageClass }}
  storageClassName: {{ .Values.volume.storageClass }}
  {{- end }}
{{- end }}

{{- if and (include "hasOwnToken" .) (not .Values.auth.tokensSecret) }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "name" .)) }}
{{- $token := dig "data" "token" (randAlphaNum 48 | b64enc) $earlier | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "metadata" (list . "token") | nindent 2 }}
data:
  token: {{ b64enc $token }}
  tokens: {{ printf "%s %s\n" $token .Release.Namespace | b64enc }}
{{- end }}

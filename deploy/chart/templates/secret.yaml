{{- if not .Values.secrets.cluster.name }}
{{- /* Old and new pods meet during an upgrade, so the secret must stay the same. */}}
{{- $old := lookup "v1" "Secret" .Release.Namespace (print (include "flowrig.name" .) "-cluster") }}
apiVersion: v1
kind: Secret
metadata: {{- include "flowrig.metadata" (dict "root" . "suffix" "-cluster") | nindent 2 }}
data:
  cluster-secret: {{ dig "data" "cluster-secret" (randAlphaNum 40 | b64enc) $old | quote }}
{{- end }}

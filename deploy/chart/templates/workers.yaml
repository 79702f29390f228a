{{- /* What all pools share. */ -}}
{{- $this := dict "root" . "component" "worker" "suffix" "-workers" -}}
apiVersion: v1
kind: Service
metadata: {{- include "flowrig.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "flowrig.labels" $this | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "flowrig.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "flowrig.labels" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
      from:
        - podSelector:
            matchLabels: {{- include "flowrig.labels" (dict "root" .) | nindent 14 }}
        {{- range .Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- with .Values.cache }}
{{- if .create }}
{{- if .existingClaim }}
{{- fail "cache.create and cache.existingClaim exclude each other" }}
{{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "flowrig.metadata" (dict "root" $ "component" "worker" "suffix" "-cache") | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  resources:
    requests: {storage: {{ quote .size }}}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

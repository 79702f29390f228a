{{- $name := include "flowrig.name" . -}}
{{- $args := list "route" "--service" (print .Release.Namespace "/" $name "-workers:http") -}}
{{- if .Values.router.sizeRoutes }}
{{- $args = list "route" }}
{{- range $pool, $given := .Values.pools }}
{{- if kindIs "map" $given }}
{{- $service := include "flowrig.poolService" (dict "root" $ "pool" $pool) }}
{{- $args = concat $args (list "--service" (print $pool "=" $.Release.Namespace "/" $service ":http")) }}
{{- end }}
{{- end }}
{{- range .Values.router.sizeRoutes }}
{{- $args = concat $args (list "--size-route" .) }}
{{- end }}
{{- end }}
{{- $this := dict "root" . "component" "router" "suffix" "-router" "values" .Values.router "args" $args -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "flowrig.metadata" $this | nindent 2 }}
spec:
  replicas: {{ int .Values.router.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A router is not ready until a worker is.
  progressDeadlineSeconds: {{ add .Values.startupTimeout 600 }}
  selector:
    matchLabels: {{- include "flowrig.labels" $this | nindent 6 }}
  template:
    metadata: {{- include "flowrig.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "flowrig.pod" $this | nindent 6 }}
      serviceAccountName: {{ print $name "-router" | quote }}
      containers:
        - {{ include "flowrig.container" $this | indent 10 | trim }}
          # Not /health, which fails while there is no worker. A restart would not help with that.
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
          lifecycle:
            # Requests keep coming until every node has heard that the pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "flowrig.metadata" (omit $this "suffix") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  # Each router has its own store of responses, so a client's next turn must reach the same one.
  sessionAffinity: {{ .Values.service.sessionAffinity | default "ClientIP" }}
  selector: {{- include "flowrig.labels" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
---
{{ include "flowrig.budget" $this }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "flowrig.metadata" $this | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "flowrig.metadata" $this | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "flowrig.metadata" $this | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ print $name "-router" | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ print $name "-router" | quote }}
    namespace: {{ quote .Release.Namespace }}

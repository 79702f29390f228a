{{/* Short enough for a Service's name with "-workers" after it. */}}
{{- define "flowrig.name" -}}
{{ contains "flowrig" .Release.Name | ternary .Release.Name (print .Release.Name "-flowrig") | trunc 55 }}
{{- end }}

{{/* Of the Service of one pool, in at most 63 characters. Takes root, pool. */}}
{{- define "flowrig.poolService" -}}
{{- $name := print (include "flowrig.name" .root) "-pool-" .pool -}}
{{ gt (len $name) 63 | ternary (print (trunc 54 $name) "-" (sha256sum $name | trunc 8)) $name }}
{{- end }}

{{/* The labels of the release, and with a component and a pool those of fewer pods. Takes root, component, pool. */}}
{{- define "flowrig.labels" -}}
app.kubernetes.io/name: flowrig
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
flowrig/pool: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes root, component, pool, and the suffix of the object's name. */}}
{{- define "flowrig.metadata" -}}
name: {{ print (include "flowrig.name" .root) (.suffix | default "") | quote }}
namespace: {{ quote .root.Release.Namespace }}
labels: {{- include "flowrig.labels" . | nindent 2 }}
{{- end }}

{{/* The rest take those and `values`, which is a pool or the router. */}}
{{- define "flowrig.podMetadata" -}}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" "prometheus.io/path" "/metrics" -}}
labels: {{- include "flowrig.labels" . | nindent 2 }}
annotations: {{- mergeOverwrite $scrape (.values.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "flowrig.pod" -}}
enableServiceLinks: false
# Longer than the routers' pause and the shutdown together.
terminationGracePeriodSeconds: {{ add .root.Values.shutdownTimeout 15 }}
securityContext: {{ toJson .root.Values.podSecurityContext }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .values "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Also takes `args`, the start of the command line. */}}
{{- define "flowrig.container" -}}
{{- $chart := .root.Values -}}
name: {{ .component }}
image: {{ print $chart.image.repository ":" ($chart.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $chart.image.pullPolicy }}
args:
  {{- range concat .args (list "--host" "0.0.0.0" "--port" 8000 "--shutdown-timeout" $chart.shutdownTimeout) }}
  - {{ include "flowrig.arg" . }}
  {{- end }}
  {{- range .values.args }}
  {{- if regexMatch "^--(port|role|shutdown[-_]timeout)(=|$)" (toString .) }}
  {{- fail (print "args cannot hold " . ": the port is fixed, and the others are the values role and shutdownTimeout") }}
  {{- end }}
  - {{ include "flowrig.arg" . }}
  {{- end }}
env:
  {{- $cluster := dict "name" (print (include "flowrig.name" .root) "-cluster") "key" "cluster-secret" }}
  {{- $secrets := dict "VLLM_API_KEY" $chart.secrets.apiKey }}
  {{- $_ := set $secrets "FLOWRIG_CLUSTER_SECRET" (empty $chart.secrets.cluster.name | ternary $cluster $chart.secrets.cluster) }}
  {{- if .pool }}
  {{- $_ := set $secrets "HF_TOKEN" $chart.secrets.hfToken }}
  - {name: HF_HOME, value: /cache}
  {{- end }}
  {{- range $variable, $secret := $secrets }}
  {{- if $secret.name }}
  - {name: {{ $variable }}, valueFrom: {secretKeyRef: {{ toJson $secret }}}}
  {{- end }}
  {{- end }}
  {{- range .values.env }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: http, containerPort: 8000}
resources: {{ toJson .values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{/* A number goes through JSON, since `quote` alone would write a million as 1e+06. */}}
{{- define "flowrig.arg" -}}
{{ kindIs "string" . | ternary . (toJson .) | toJson }}
{{- end }}

{{- define "flowrig.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "flowrig.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod that serves nobody must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "flowrig.labels" . | nindent 6 }}
{{- end }}

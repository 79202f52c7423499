{{/* It is short enough for a Service's name to have a pool's after it. */}}
{{- define "slackwater.name" -}}
{{- $name := ternary .Release.Name (printf "%s-slackwater" .Release.Name) (contains "slackwater" .Release.Name) -}}
{{- $name | trunc 36 | trimSuffix "-" -}}
{{- end }}

{{/* The templates below take a dict of `root` and `part`. */}}
{{- define "slackwater.selector" -}}
app.kubernetes.io/name: slackwater
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{- define "slackwater.metadata" -}}
name: {{ include "slackwater.name" .root }}-{{ .part }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels:
  {{- include "slackwater.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "slackwater.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "slackwater.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "slackwater.selector" . | nindent 4 }}
  ports: [{name: http, port: {{ .port }}, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "slackwater.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "slackwater.selector" . | nindent 6 }}
{{- end }}

{{/* What a container that serves HTTP adds. It also takes `port`, and the path that says `ready`. */}}
{{- define "slackwater.serving" -}}
ports: [{name: http, containerPort: {{ .port }}}]
startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {path: {{ .ready }}, port: http}, timeoutSeconds: 5, periodSeconds: 5}
# A Service goes on sending connections for a moment after a pod is told to stop.
lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
{{- end }}

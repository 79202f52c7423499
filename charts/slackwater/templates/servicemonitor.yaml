{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "slackwater.metadata" (dict "root" $ "part" "api" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "slackwater.selector" (dict "root" $ "part" "api") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      authorization:
        credentials: {name: {{ $.Values.existingSecret | quote }}, key: {{ .secretKey | quote }}}
{{- end }}
{{- end }}

{{- if .Values.gateway.enabled }}
{{- /* It gives open chats 25 s to finish, after the 5 s that it waits for its Service. */}}
{{- $gateway := dict "root" . "part" "gateway" "port" 8081 "ready" "/healthz" "grace" 40 }}
{{ include "slackwater.deployment" $gateway }}
          args: [gateway, --host, 0.0.0.0, --gateway-port, "8081"]
          {{- include "slackwater.serving" $gateway | nindent 10 }}
---
{{ include "slackwater.service" $gateway }}
{{- end }}

{{- $api := dict "root" . "part" "api" "port" 8080 "ready" "/readyz" -}}
{{ include "slackwater.deployment" $api }}
          args: [api, --host, 0.0.0.0, --port, "8080"]
          {{- include "slackwater.serving" $api | nindent 10 }}
---
{{ include "slackwater.service" $api }}

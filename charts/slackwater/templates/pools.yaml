{{- range $name, $pool := .Values.pools }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "slackwater.metadata" (dict "root" $ "part" (printf "pool-%s" $name) "namespace" $pool.namespace) | nindent 2 }}
spec:
  # Its name then has the address of each ready pod, and no load balancer stands between.
  clusterIP: None
  selector: {{ toJson $pool.selector }}
  ports: [{name: http, port: {{ $pool.port }}}]
{{- end }}

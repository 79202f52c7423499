{{ include "slackwater.deployment" (dict "root" . "part" "worker") }}
          args:
            - worker
            - --dispatchers={{ .Values.worker.dispatchers }}
            {{- range .Values.backends }}
            - {{ printf "--backend=%s" . | quote }}
            {{- end }}
            {{- range $name, $pool := .Values.pools }}
            - --backend={{ $name }}=dns+http://{{ include "slackwater.name" $ }}-pool-{{ $name }}.{{ $pool.namespace | default $.Release.Namespace }}.svc:{{ $pool.port }}
            {{- end }}
          # It touches this file every 5 s while it can write to the database.
          readinessProbe:
            exec: {command: [sh, -c, "find /data/worker-alive -mmin -1 | grep -q ."]}
            timeoutSeconds: 5
          # A restart would not bring a database back, so this one is patient.
          livenessProbe:
            exec: {command: [sh, -c, "find /data/worker-alive -mmin -1 | grep -q ."]}
            timeoutSeconds: 5
            periodSeconds: 30
            failureThreshold: 10

{{/* A pod's template. It ends inside its container, to which the caller adds the arguments. */}}
{{- define "slackwater.pod" -}}
{{- $values := .root.Values -}}
{{- $claim := $values.storage.existingClaim -}}
{{- if eq (empty $claim) (empty $values.storage.url) -}}
{{- fail "Set either storage.url or storage.existingClaim" -}}
{{- end -}}
{{- $storage := $values.storage.url | default "/files" -}}
{{- if eq .part "gateway" -}}
{{- /* The gateway never reads the file store. */ -}}
{{- $claim = "" -}}
{{- $storage = "/data/store" -}}
{{- end -}}
metadata:
  labels:
    {{- include "slackwater.selector" . | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  restartPolicy: {{ .restart | default "Always" }}
  terminationGracePeriodSeconds: {{ .grace | default 30 }}
  # A Service named slackwater would otherwise set SLACKWATER_PORT, which is one of our settings.
  enableServiceLinks: false
  # The pod's own first process then reaps the children of a part that was killed.
  shareProcessNamespace: true
  automountServiceAccountToken: false
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ . | quote }}
  {{- end }}
  securityContext: {{ toJson $values.podSecurityContext }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson $values.nodeSelector }}
  tolerations: {{ toJson $values.tolerations }}
  affinity: {{ toJson $values.affinity }}
  volumes:
    - {name: data, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- with $claim }}
    - {name: files, persistentVolumeClaim: {claimName: {{ . | quote }}}}
    {{- end }}
  containers:
    - name: {{ .part }}
      image: {{ printf "%s:%s" (required "Set image.repository" $values.image.repository) $values.image.tag | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      resources: {{ toJson (index $values .part).resources }}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: tmp, mountPath: /tmp}
        {{- if $claim }}
        - {name: files, mountPath: /files}
        {{- end }}
      envFrom:
        - secretRef: {name: {{ required "Set existingSecret" $values.existingSecret | quote }}}
      env:
        {{- $ours := dict "SLACKWATER_DATA_DIR" "/data" "SLACKWATER_STORAGE_URL" $storage "SLACKWATER_LOG_FORMAT" "json" }}
        {{- range $name, $value := merge (dict) $values.env $ours }}
        {{- /* Helm reads every number as a float, and would write 1000000 as 1e+06. */}}
        - {name: {{ $name | quote }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
        {{- end }}
        # For operators' commands, as in `kubectl exec deploy/slackwater-api -- slackwater hold`.
        - name: SLACKWATER_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ $values.existingSecret | quote }}, key: SLACKWATER_OPERATOR_KEY}
{{- end }}

{{/* A Deployment, up to the same place. */}}
{{- define "slackwater.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "slackwater.metadata" . | nindent 2 }}
spec:
  replicas: {{ (index .root.Values .part).replicas }}
  selector:
    matchLabels:
      {{- include "slackwater.selector" . | nindent 6 }}
  template:
    {{- include "slackwater.pod" . | nindent 4 }}
{{- end }}

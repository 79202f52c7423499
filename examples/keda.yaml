# Scales the vLLM Deployment `llama` from zero for batch work: see docs/deadlines.md.
# Every API process reports the same figures, so the queries take the largest for each model.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: llama
spec:
  scaleTargetRef:
    name: llama
  minReplicaCount: 0
  maxReplicaCount: 4
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # New replicas bring the late work down to nothing, and must not be removed for that.
        scaleDown: {stabilizationWindowSeconds: 3600}
  triggers:
    # Any backlog wakes one replica, and there is one for every 8 hours of it.
    # The empty name stands for batches that wait for any backend to say what it serves.
    - type: prometheus
      name: backlog
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (model) (slackwater_backlog_engine_hours{model=~"llama|"}))
        threshold: "8"
        activationThreshold: "0"
    # One replica for every hour of work that would miss its deadline.
    - type: prometheus
      name: late
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(slackwater_late_engine_hours{model="llama"})
        threshold: "1"

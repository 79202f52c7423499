# See docs/kubernetes.md. The chart brings no PostgreSQL, Redis or bucket.

image:
  # Required. Build the repository's Dockerfile, and push it to a registry of yours.
  repository: ""
  tag: latest
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required. Each key of this Secret becomes a variable of every container. It needs
# SLACKWATER_DATABASE_URL, SLACKWATER_REDIS_URL and SLACKWATER_OPERATOR_KEY, and may have others,
# such as SLACKWATER_BACKEND_API_KEY, PGPASSWORD and AWS_SECRET_ACCESS_KEY.
existingSecret: ""

# One of the two is required.
storage:
  # Such as s3://my-bucket/slackwater.
  url: ""
  # A ReadWriteMany claim.
  existingClaim: ""

# Engines that have an address, each as [NAME=]URL.
backends: []

# Engines that are found by their pods' labels. Each entry gets a headless Service, and each ready
# pod becomes a backend.
#   llama: {selector: {model: llama}, port: 8000, namespace: vllm}
pools: {}

# More settings, by their variables. Secrets belong in existingSecret.
#   SLACKWATER_PURGE_DAYS: 90
env: {}

api:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 384Mi}
    limits: {memory: 1Gi}

worker:
  replicas: 2
  # How many backends each worker can feed. Together they should cover every replica, even with
  # one worker lost. Allow 300 MB for each.
  dispatchers: 4
  # A limit on CPU would delay the pauses that protect chat.
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 3Gi}

gateway:
  enabled: false
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

migration:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # The key of existingSecret that holds the scraper's API key. Any key but an operator's sees
  # only its own tenant's series.
  secretKey: SLACKWATER_OPERATOR_KEY

# These apply to every pod. No pod calls Kubernetes, so an account is only for a bucket's role.
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}

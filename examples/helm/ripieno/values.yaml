image:
  # Build it from the Dockerfile, and push it to your registry.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Kafka's bootstrap servers, comma-separated.
brokers: ""
# The prefix of topics and groups. By default, the release's name.
app: ""
# The text of a config file. Keep secrets out of it.
config: ""

# An existing Secret whose keys become environment variables, such as RIPIENO_HTTP_TOKEN and RIPIENO_KAFKA_PASSWORD.
secret: ""
# An existing Secret with certificates and keys, mounted at /etc/ripieno/files.
filesSecret: ""

serviceAccount:
  # For example, the role for MSK's IAM.
  annotations: {}

service:
  type: ClusterIP
  port: 8080

# Replicas beyond a role's instance count are standbys. The ranker and each server hold the whole model in memory.
roles:
  intake:
    replicas: 1
    resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 1Gi}}
  clusterer:
    replicas: 1
    resources: {requests: {cpu: 250m, memory: 1Gi}, limits: {memory: 2Gi}}
  nodes:
    replicas: 1
    resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 4Gi}}
  ranker:
    replicas: 1
    resources: {requests: {cpu: 1, memory: 2Gi}, limits: {memory: 4Gi}}
  evaluator:
    replicas: 1
    resources: {requests: {cpu: 100m, memory: 1Gi}, limits: {memory: 2Gi}}
  server:
    replicas: 2
    # A lagging server loads a second copy of the model while it serves from the first.
    resources: {requests: {cpu: 500m, memory: 2Gi}, limits: {memory: 6Gi}}

# The image runs as any user. On OpenShift, set runAsUser and fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
nodeSelector: {}
tolerations: []

# Required. Built from deploy/Dockerfile, such as registry.example.com/pennon:0.1.0.
image: ""
imagePullSecrets: []

# Required. s3://bucket/prefix, az://container/prefix or gs://bucket/prefix.
store: ""

# Required. A Secret whose entry `keys` is a keys file with an admin key.
keysSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes them. Nodes call each other by their pods' names,
  # so the certificate must also be for *.NAMESPACE.pod.cluster.local.
  secret: ""
  clusterDomain: cluster.local

serviceType: ClusterIP

nodes:
  count: 3
  # A Secret of variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  credentialsSecret: ""
  # For a cloud's workload identity, in place of that Secret.
  serviceAccountAnnotations: {}
  # Variables that are not secret, such as AWS_REGION.
  env: {}
  # More options of `pennon serve`. Without --memory, a node takes half of its limit.
  args: []
  resources:
    requests: { cpu: 2, memory: 8Gi }
    limits: { memory: 8Gi }
  # The disk cache, on an emptyDir.
  cacheGiB: 20
  # Seconds that calls may go on after SIGTERM.
  grace: 10
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []

# Read replicas, behind the Service NAME-replica. Any setting of `nodes` can be given here, and the others are as there,
# apart from these.
replicas:
  count: 0
  # Credentials that can only read.
  credentialsSecret: ""
  serviceAccountAnnotations: {}

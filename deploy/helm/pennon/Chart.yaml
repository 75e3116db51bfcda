apiVersion: v2
name: pennon
description: Write nodes and read replicas for Lance tables in a bucket
version: 0.1.0
appVersion: 0.1.0
# For the pause before SIGTERM.
kubeVersion: ">=1.30.0-0"

{{- /* The objects of the nodes, or of the replicas. Takes `root`, `role`, `name` and `group`, which holds its values. */}}

{{- define "pennon.selector" -}}
app.kubernetes.io/name: pennon
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "pennon.metadata" -}}
name: {{ .name | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "pennon.selector" . | nindent 2 }}
{{- end }}

{{- define "pennon.group" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "pennon.metadata" . | nindent 2 }}
  annotations: {{ toJson .group.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata: {{- include "pennon.metadata" . | nindent 2 }}
spec:
  type: {{ .root.Values.serviceType }}
  selector: {{- include "pennon.selector" . | nindent 4 }}
  ports:
    - { name: pennon, port: 7433, targetPort: pennon }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pennon.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pennon.selector" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pennon.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .group.count }}
  # A new node has its share of the shards before an old one leaves.
  minReadySeconds: 10
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "pennon.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "pennon.selector" . | fromYaml | mergeOverwrite (deepCopy .group.podLabels) | toJson }}
      annotations: {{ toJson .group.podAnnotations }}
    spec: {{- include "pennon.pod" . | nindent 6 }}
{{- end }}

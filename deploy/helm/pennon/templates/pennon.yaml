{{- /* A folder in a pod would go with the pod, and each node would have its own. */}}
{{- if not (regexMatch "^(s3|az|abfss|gs)://" .Values.store) }}
{{- fail "set store to a bucket, such as s3://bucket/prefix" }}
{{- end }}

{{- $name := .Release.Name }}
{{- include "pennon.group" (dict "root" $ "role" "node" "name" $name "group" .Values.nodes) }}
{{- if gt (int .Values.replicas.count) 0 }}
{{- /* A replica must not get the nodes' right to write by default. */}}
{{- $inherited := omit .Values.nodes "credentialsSecret" "serviceAccountAnnotations" | deepCopy }}
{{- $group := mergeOverwrite $inherited .Values.replicas }}
{{- include "pennon.group" (dict "root" $ "role" "replica" "name" (printf "%s-replica" $name) "group" $group) }}
{{- end }}

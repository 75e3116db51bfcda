{{- /* A pod's spec. Takes what `pennon.group` does. */}}

{{- define "pennon.pod" -}}
{{- $values := .root.Values -}}
{{- $tls := $values.tls.secret -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $tls) -}}
serviceAccountName: {{ .name | quote }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson .group.nodeSelector }}
tolerations: {{ toJson .group.tolerations }}
# They would be variables that start with PENNON_.
enableServiceLinks: false
# The pause before SIGTERM, the calls' grace, and handing the shards over.
terminationGracePeriodSeconds: {{ add 5 .group.grace 20 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "pennon.selector" . | nindent 8 }}
containers:
  - name: pennon
    image: {{ required "set image to one that is built from deploy/Dockerfile" $values.image | quote }}
    {{- if $tls }}
    # This name spells the pod's address, so no resolver can have a stale answer for it.
    command: [bash, -c, 'PENNON_ADVERTISE="${POD_IP//./-}.$POD_DOMAIN:7433" exec pennon "$@"', bash]
    {{- end }}
    args:
      - serve
      - {{ printf "--store=%s" $values.store | quote }}
      - --listen=0.0.0.0:7433
      - --keys=/etc/pennon/keys/keys
      - --grace={{ int .group.grace }}
      {{- if $tls }}
      - --tls-cert=/etc/pennon/tls/tls.crt
      - --tls-key=/etc/pennon/tls/tls.key
      {{- end }}
      {{- if eq .role "replica" }}
      - --replica
      {{- end }}
      {{- range .group.args }}
      - {{ quote . }}
      {{- end }}
    env:
      - name: POD_IP
        valueFrom: { fieldRef: { fieldPath: status.podIP } }
      {{- $env := dict "PENNON_LOG_FORMAT" "json" "XDG_CACHE_HOME" "/var/cache" }}
      {{- $_ := set $env "PENNON_CACHE_SIZE" (printf "%dGiB" (int .group.cacheGiB)) }}
      {{- if $tls }}
      {{- $_ := set $env "POD_DOMAIN" (printf "%s.pod.%s" .root.Release.Namespace $values.tls.clusterDomain) }}
      {{- $_ := set $env "PENNON_TLS_CA" "/etc/pennon/tls/ca.crt" }}
      {{- else }}
      {{- $_ := set $env "PENNON_ADVERTISE" "$(POD_IP):7433" }}
      {{- end }}
      {{- range $name, $value := mergeOverwrite $env .group.env }}
      - { name: {{ quote $name }}, value: {{ quote $value }} }
      {{- end }}
    {{- with .group.credentialsSecret }}
    envFrom:
      - secretRef: { name: {{ quote . }} }
    {{- end }}
    ports:
      - { name: pennon, containerPort: 7433 }
    {{- $disk := dict "requests" (dict "ephemeral-storage" (printf "%dGi" (add .group.cacheGiB 1))) }}
    resources: {{ mergeOverwrite $disk .group.resources | toJson }}
    # The port opens once the store has answered, and before the replay.
    startupProbe:
      httpGet: { path: /healthz, port: pennon, scheme: {{ $scheme }} }
      periodSeconds: 2
      failureThreshold: 120
    livenessProbe:
      httpGet: { path: /healthz, port: pennon, scheme: {{ $scheme }} }
      timeoutSeconds: 5
      failureThreshold: 6
    readinessProbe:
      httpGet: { path: /readyz, port: pennon, scheme: {{ $scheme }} }
      periodSeconds: 2
      timeoutSeconds: 2
    lifecycle:
      # The Service stops sending calls a moment after a pod is told to go.
      preStop: { sleep: { seconds: 5 } }
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: { drop: [ALL] }
    volumeMounts:
      - { name: cache, mountPath: /var/cache }
      - { name: tmp, mountPath: /tmp }
      - { name: keys, mountPath: /etc/pennon/keys, readOnly: true }
      {{- if $tls }}
      - { name: tls, mountPath: /etc/pennon/tls, readOnly: true }
      {{- end }}
volumes:
  # Kubernetes evicts a pod that passes this, so it is above what the node keeps to.
  - name: cache
    emptyDir: { sizeLimit: {{ add .group.cacheGiB 1 }}Gi }
  - name: tmp
    emptyDir: {}
  - name: keys
    secret:
      secretName: {{ required "set keysSecret to a Secret whose entry `keys` has the API keys" $values.keysSecret | quote }}
      defaultMode: 0440
  {{- if $tls }}
  - name: tls
    secret:
      secretName: {{ quote $tls }}
      defaultMode: 0440
  {{- end }}
{{- end }}

{{- range $role, $own := .Values.roles }}
{{- $selector := include "ripieno.selector" (dict "root" $ "role" $role) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ripieno.name" $ }}-{{ $role }}
  labels: {{- $selector | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  progressDeadlineSeconds: 1800
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ merge (dict "checksum/config" (sha256sum $.Values.config)) $.Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "ripieno.name" $ }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: {{ toJson $.Values.podSecurityContext }}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: {{ $role }}
          image: {{ printf "%s:%v" (required "Set image.repository." $.Values.image.repository) ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [run, {{ $role }}]
          env:
            - {name: RIPIENO_BROKERS, value: {{ required "Set brokers." $.Values.brokers | quote }}}
            - {name: RIPIENO_APP, value: {{ $.Values.app | default $.Release.Name | quote }}}
            - {name: RIPIENO_CONFIG, value: /etc/ripieno/config/ripieno.toml}
            - {name: RIPIENO_HTTP_ADDRESS, value: "0.0.0.0:8080"}
          envFrom:
            - secretRef:
                name: {{ required "Set secret to the name of a Secret with RIPIENO_HTTP_TOKEN." $.Values.secret | quote }}
          ports:
            - {name: http, containerPort: 8080}
          # A new pod compiles the kernels before it listens.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- /* A standby is never ready, so this probe would block the rollout of any other role. */}}
          {{- if eq $role "server" }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          {{- end }}
          resources: {{ toJson $own.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/ripieno/config, readOnly: true}
            {{- if $.Values.filesSecret }}
            - {name: files, mountPath: /etc/ripieno/files, readOnly: true}
            {{- end }}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: {{ include "ripieno.name" $ }}}
        {{- if $.Values.filesSecret }}
        - name: files
          secret: {secretName: {{ $.Values.filesSecret | quote }}, defaultMode: 0440}
        {{- end }}
{{- end }}

{{- $servers := include "ripieno.selector" (dict "root" . "role" "server") -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ripieno.name" . }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- $servers | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ripieno.name" . }}-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $servers | nindent 6 }}

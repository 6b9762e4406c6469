apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ripieno.name" . }}
data:
  ripieno.toml: {{ .Values.config | quote }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ripieno.name" . }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false

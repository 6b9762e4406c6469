{{- define "ripieno.name" -}}
{{ (contains "ripieno" .Release.Name | ternary .Release.Name (printf "%s-ripieno" .Release.Name)) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "ripieno.selector" -}}
app.kubernetes.io/name: ripieno
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

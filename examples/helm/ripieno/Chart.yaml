apiVersion: v2
name: ripieno
description: A real-time recommender for Kafka, with read-only servers behind a Service.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"

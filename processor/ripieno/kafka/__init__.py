"""The pipeline on Kafka: topics, intake, Faust stage runners, checkpoints, replicas and backups."""

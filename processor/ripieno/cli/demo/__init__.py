"""The demo, which runs on a temporary Kafka broker or in process."""

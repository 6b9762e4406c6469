"""Local process management: the Kafka broker, the role supervisor and port assignment."""

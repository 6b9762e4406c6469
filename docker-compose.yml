# Kafka, each role as a service, and a server for the API. Only this machine can reach the ports.
#
#   export RIPIENO_HTTP_TOKEN=$(openssl rand -hex 16)    # without it, the API and the dashboard are unreachable
#   docker compose up --detach --build
#   docker compose run --rm cli replay synthetic

name: ripieno

x-ripieno: &ripieno
  build: .
  init: true
  environment: &settings
    RIPIENO_BROKERS: kafka:19092
    RIPIENO_HTTP_ADDRESS: 127.0.0.1:8080
    RIPIENO_APP:
    RIPIENO_PRESET:
  depends_on:
    kafka:
      condition: service_healthy
  volumes:
    - cache:/cache

x-role: &role
  <<: *ripieno
  read_only: true
  volumes:
    - cache:/cache
    - /state
  tmpfs: /tmp
  restart: unless-stopped
  stop_grace_period: 20s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]
    # The first start compiles the kernels.
    start_period: 5m

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,SERVICES://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,SERVICES://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,SERVICES:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: SERVICES
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - topics:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 20s
      start_period: 1m

  intake:
    <<: *role
    command: [run, intake]

  clusterer:
    <<: *role
    command: [run, clusterer]

  nodes:
    <<: *role
    command: [run, nodes]

  ranker:
    <<: *role
    command: [run, ranker]

  evaluator:
    <<: *role
    command: [run, evaluator]

  server:
    <<: *role
    # Access from outside the container needs a non-loopback address, which requires a token.
    command: run server ${RIPIENO_HTTP_TOKEN:+--http 0.0.0.0:8080}
    environment:
      <<: *settings
      RIPIENO_HTTP_TOKEN:
    ports:
      - 127.0.0.1:8080:8080

  # Any other command: docker compose run --rm cli monitor
  cli:
    <<: *ripieno
    profiles: [cli]

volumes:
  topics:
  cache:

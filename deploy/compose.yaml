# One broker, one Redis and any number of workers. See docs/deployment.md.
name: streamer

x-streamer: &streamer
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  environment:
    STREAMER_STORE: redis://redis:6379
    STREAMER_KAFKA: kafka:19092
  depends_on:
    kafka: {condition: service_healthy}
    redis: {condition: service_healthy}

services:
  worker:
    <<: *streamer
    # `status` fails and prints the reason until `load` has created a deployment.
    entrypoint: [sh, -c, 'until streamer status >/dev/null; do sleep 5; done; exec streamer "$$@"', sh]
    command: [worker]
    restart: unless-stopped
    stop_grace_period: 30s
    deploy:
      replicas: 2

  # For single commands: docker compose run --rm cli top5 42
  cli:
    <<: *streamer
    profiles: [cli]

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      CLUSTER_ID: c3RyZWFtZXItZG9ja2VyMQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # Containers and the host reach the broker by different names, so each has a listener.
      KAFKA_LISTENERS: PLAINTEXT://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      start_period: 60s

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      # Redis replies LOADING until it has loaded its data.
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 5m

volumes:
  kafka:
  redis:

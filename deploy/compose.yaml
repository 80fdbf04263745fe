# export STREAMNB_SERVE_SCORE_TOKEN=$(openssl rand -hex 24) STREAMNB_SERVE_ADMIN_TOKEN=$(openssl rand -hex 24)
# docker compose -f deploy/compose.yaml up --build
name: streamnb

x-streamnb: &streamnb
  build: { context: .., dockerfile: deploy/Dockerfile }
  read_only: true
  tmpfs: [/tmp]
  volumes:
    - ./streamnb.toml:/etc/streamnb/streamnb.toml:ro
    - snapshots:/data

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 5s
      timeout: 20s
      retries: 20

  first-shoppers:
    <<: *streamnb
    command: [produce, --topic, purchases, --create, "6", --generated, --count, "5000"]
    depends_on:
      kafka: { condition: service_healthy }

  shoppers:
    <<: *streamnb
    command: [produce, --topic, purchases, --generated, --count, "0", --rate, "50"]
    depends_on:
      first-shoppers: { condition: service_completed_successfully }

  streamnb:
    <<: *streamnb
    command: [run, --host, 0.0.0.0]
    environment:
      STREAMNB_SERVE_SCORE_TOKEN: ${STREAMNB_SERVE_SCORE_TOKEN:?set it to a long random string}
      STREAMNB_SERVE_ADMIN_TOKEN: ${STREAMNB_SERVE_ADMIN_TOKEN:?set it to a long random string}
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    stop_grace_period: 45s
    depends_on:
      first-shoppers: { condition: service_completed_successfully }

volumes:
  kafka:
  snapshots:

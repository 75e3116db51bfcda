# Three nodes on one MinIO, for trying a cluster on one machine. docs/deploying.md says how to start it.
name: pennon

x-environment: &environment
  PENNON_KEYS: ${PENNON_API_KEY:?set it to a new key, such as that from openssl rand -hex 24}
  PENNON_API_KEY: ${PENNON_API_KEY}
  PENNON_CACHE_SIZE: 2GiB
  AWS_ENDPOINT: http://minio:9000
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: minio-root
  AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?set it to a new password of at least 8 characters}

x-node: &node
  build: { context: .., dockerfile: deploy/Dockerfile }
  command: [serve, --store=s3://pennon/tables, "--listen=0.0.0.0:7433", --memory=1GiB]
  depends_on:
    minio: { condition: service_healthy }
  healthcheck:
    test: [CMD, pennon, tables]
    interval: 10s
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    # MinIO serves each folder that it finds as a bucket.
    entrypoint: [sh, -c, mkdir -p /data/pennon && exec minio server /data]
    environment:
      MINIO_ROOT_USER: minio-root
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD}
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30
    ports: ["127.0.0.1:9000:9000"]
    restart: unless-stopped
    volumes: ["minio:/data"]
  node1:
    <<: *node
    environment: { <<: *environment, PENNON_ADVERTISE: "node1:7433" }
    ports: ["127.0.0.1:7433:7433"]
  node2:
    <<: *node
    environment: { <<: *environment, PENNON_ADVERTISE: "node2:7433" }
    ports: ["127.0.0.1:7434:7433"]
  node3:
    <<: *node
    environment: { <<: *environment, PENNON_ADVERTISE: "node3:7433" }
    ports: ["127.0.0.1:7435:7433"]

volumes:
  minio:

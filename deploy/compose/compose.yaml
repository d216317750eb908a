# Two workers and a client. To add a worker, add a service here and its address to cluster.json.
name: eagermesh

x-environment: &environment
  EAGERMESH_TOKEN: ${EAGERMESH_TOKEN:?set it to a long random secret, such as the output of openssl rand -hex 32}

x-container: &container
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  environment: *environment
  volumes: ["./cluster.json:/etc/eagermesh/cluster.json:ro"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *container
  environment:
    <<: *environment
    EAGERMESH_BIND: 0.0.0.0 # the health check dials loopback
  restart: unless-stopped
  healthcheck:
    test: [CMD, eagermesh, status, --only, --timeout, "5", "127.0.0.1:2222"]
    interval: 10s
    timeout: 10s
    start_period: 30s

services:
  worker-0:
    <<: *worker
    command: [eagermesh, worker, --cluster, /etc/eagermesh/cluster.json, --job, worker, --task, "0"]
  worker-1:
    <<: *worker
    command: [eagermesh, worker, --cluster, /etc/eagermesh/cluster.json, --job, worker, --task, "1"]
  client:
    <<: *container
    profiles: [client] # started by `run`, and not by `up`
    command: [eagermesh, status, /etc/eagermesh/cluster.json]
    depends_on:
      worker-0: {condition: service_healthy}
      worker-1: {condition: service_healthy}

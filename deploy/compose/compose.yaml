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
    test:
      - CMD
      - python
      - -c
      - |
        import grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc
        channel = grpc.insecure_channel("127.0.0.1:2222", [("grpc.enable_http_proxy", 0)])
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        raise SystemExit(reply.status != reply.SERVING)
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

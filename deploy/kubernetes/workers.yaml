# Workers for em.connect(). The cluster file lists one address for each replica.
apiVersion: v1
kind: ConfigMap
metadata:
  name: eagermesh-cluster
data:
  cluster.json: |
    {"cluster": {"worker": ["eagermesh-worker-0.eagermesh:2222", "eagermesh-worker-1.eagermesh:2222"]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: eagermesh-worker
spec:
  replicas: 2
  serviceName: eagermesh
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: eagermesh, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: eagermesh, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      # Otherwise a Service named eagermesh-data, say, would set EAGERMESH_DATA_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: eagermesh # replace with the name under which you pushed it
          # args and not command, which would replace the image's init process.
          args: [eagermesh, worker, --cluster, /etc/eagermesh/cluster.json, --job, worker, --task, "$(POD_INDEX)"]
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            # Probes dial this address, and the pod's name may not resolve yet.
            - name: EAGERMESH_BIND
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: EAGERMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: eagermesh-token, key: token}
            - {name: EAGERMESH_DATA_PORT, value: "2223"}
            # Below the container's limit, so that too large a tensor is an error and not a kill.
            - {name: EAGERMESH_MEMORY_LIMIT, value: 1536M}
            # Each pod has its own address, so if you set EAGERMESH_METRICS_PORT, all can serve on that one port.
            - {name: EAGERMESH_METRICS_PORT_STEP, value: "0"}
          ports:
            - {name: grpc, containerPort: 2222}
            - {name: data, containerPort: 2223}
          # Not grpc, since that probe speaks no TLS.
          readinessProbe:
            tcpSocket: {port: 2222}
            periodSeconds: 5
            timeoutSeconds: 5
          # Five minutes: the answer needs the GIL, which an op may hold, and a restart loses every tensor.
          livenessProbe:
            exec:
              # Kubernetes expands no variable from a field here, so a shell does. The brackets suit IPv4 too.
              command: [sh, -c, 'exec eagermesh status --only --timeout 15 "[$EAGERMESH_BIND]:2222"']
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cluster, mountPath: /etc/eagermesh, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cluster
          configMap: {name: eagermesh-cluster}
        - name: tmp
          emptyDir: {}

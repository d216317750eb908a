# Gives each pod of the StatefulSet and of the Job the name <its host name>.eagermesh.
apiVersion: v1
kind: Service
metadata:
  name: eagermesh
spec:
  clusterIP: None
  # Otherwise a busy worker that misses its readiness probe would lose its name.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: eagermesh
  ports:
    - name: grpc
      port: 2222

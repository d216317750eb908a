# No container starts until this has the key "token", and applying this file again leaves that key alone:
#   printf '{"stringData": {"token": "%s"}}' "$(openssl rand -hex 32)" |
#     kubectl patch secret eagermesh-token --patch-file /dev/stdin
apiVersion: v1
kind: Secret
metadata:
  name: eagermesh-token
type: Opaque

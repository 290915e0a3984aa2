name: trainer-and-server
roles:
  server:
    launcher: none
    run: python3 serve.py --port 8471
    ready: {port: 8471}
    background: true
  trainer:
    nodes: 2
    run: [python3, train.py, --server, {expand: "${TRAINCTL_ROLE_SERVER_ADDR}:8471"}]

name: ray-rl
nodes: 2
launcher: ray
run: [python3, train.py]

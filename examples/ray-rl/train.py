"""REINFORCE, with a rollout actor on each of Ray's nodes. Nothing here knows of trainctl."""

import ray
from corridor import LENGTH, Player
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

STEPS, EPISODES, RATE = 30, 128, 8.0

ray.init()
actor = ray.remote(Player)
players = [
    actor.options(
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    ).remote(seed)
    for seed, node in enumerate(ray.nodes())
]
print(f"rollouts on {len(players)} nodes")

policy = [0.0] * LENGTH
for step in range(1, STEPS + 1):
    batches = ray.get([player.play.remote(policy, EPISODES) for player in players])
    episodes = [episode for batch in batches for episode in batch]
    mean = sum(reward for reward, _ in episodes) / len(episodes)
    for reward, gradient in episodes:
        for place, slope in enumerate(gradient):
            policy[place] += RATE * (reward - mean) * slope / len(episodes)
    print(f"step {step} reward {mean:.3f}")

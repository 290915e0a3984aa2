name: verl-grpo
nodes: 2
image: registry.example/verl:0.5 # verl's dependencies: Ray, vLLM and FlashAttention
code: {git: "https://github.com/volcengine/verl.git", ref: v0.5.0}
secrets: [{name: HF_TOKEN, optional: true}]
launcher: ray
compile:
  - name: gsm8k
    run: python3 -m examples.data_preprocess.gsm8k --local_dir "$TRAINCTL_OUTPUT_DIR/gsm8k"
    scope: once
run:
  - python3
  - -m
  - verl.trainer.main_ppo
  - algorithm.adv_estimator=grpo
  - {expand: "data.train_files=${TRAINCTL_OUTPUT_DIR}/gsm8k/train.parquet"}
  - {expand: "data.val_files=${TRAINCTL_OUTPUT_DIR}/gsm8k/test.parquet"}
  - data.train_batch_size=1024
  - data.max_response_length=1024
  - actor_rollout_ref.model.path=Qwen/Qwen2-7B-Instruct
  - actor_rollout_ref.actor.use_kl_loss=True
  - actor_rollout_ref.actor.ppo_mini_batch_size=256
  - actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16
  - actor_rollout_ref.rollout.name=vllm
  - actor_rollout_ref.rollout.n=5
  - actor_rollout_ref.rollout.tensor_model_parallel_size=2
  - actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16
  - actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16
  - "trainer.logger=[console]"
  - trainer.save_freq=20
  - {expand: "trainer.default_local_dir=${TRAINCTL_OUTPUT_DIR}/checkpoints"}
  - {expand: "trainer.nnodes=${TRAINCTL_NNODES}"}
  - {expand: "trainer.n_gpus_per_node=${TRAINCTL_PROCS_PER_NODE}"}
restarts: 2
backend: k8s
options: {gpus_per_node: 8}

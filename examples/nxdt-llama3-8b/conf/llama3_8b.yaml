# Llama 3 8B at a sequence length of 8192, for NxDT's training_orchestrator.py.
name: hf_llama # NxDT picks the model's class by this name.
model_source: hf
seed: 1234

hydra:
  run:
    dir: ${oc.env:TRAINCTL_SCRATCH_DIR} # By default every worker makes ./outputs.
  output_subdir: null

trainer:
  num_nodes: ??? # These two come from trainctl.yaml.
  devices: ???
  lnc: ${oc.decode:${oc.env:NEURON_LOGICAL_NC_CONFIG,1}}
  max_steps: 10000
  max_epochs: -1
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  # No validation.
  val_check_interval: 10001
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  limit_val_batches: 0.0
  limit_test_batches: 0.0

exp_manager:
  name: llama3_8b
  exp_dir: ${oc.env:TRAINCTL_OUTPUT_DIR} # Null would put checkpoints beside the code.
  explicit_log_dir: null
  resume_if_exists: true
  resume_ignore_no_checkpoint: true
  resume_from_checkpoint: null
  create_checkpoint_callback: true
  checkpoint_callback_params:
    every_n_train_steps: 100
    filename: llama3_8b--{step}-{consumed_samples}
    monitor: step
    mode: max
    save_top_k: 2
    save_last: false
    model_parallel_size: ${multiply:${distributed_strategy.tensor_model_parallel_size},${distributed_strategy.pipeline_model_parallel_size}}
  async_checkpointing: false
  save_xser: true
  load_xser: true
  save_bf16: false
  create_tensorboard_logger: true
  log_local_rank_0_only: true
  log_gradient_norm: true
  log_parameter_norm: true
  enable_recovery_time_instrumentation: false

distributed_strategy:
  tensor_model_parallel_size: 32
  kv_replicator: 4 # The 8 key-value heads, copied to fill 32 ranks.
  pipeline_model_parallel_size: 1
  virtual_pipeline_model_parallel_size: 1
  sequence_parallel: true
  zero1: true

data:
  train_dir: ${oc.env:TRAINCTL_MOUNT_DATA}/llama3-tokenized-8k
  global_batch_size: 1024
  micro_batch_size: 1

model:
  model_config: ${oc.env:TRAINCTL_CODE_DIR}/examples/conf/llama3_8b_model.json
  num_layers: 32
  hidden_size: 4096
  encoder_seq_length: 8192
  max_position_embeddings: 8192
  rope_theta: 500000.0
  qkv_linear: true
  fuse_qkv: true
  fusions: {softmax: true, flash_attention: true}
  activations_checkpoint_granularity: selective
  activations_checkpoint_recompute: [CoreAttention]
  use_cpu_initialization: true
  do_layer_norm_weight_decay: true
  optim:
    name: adamw_fp32OptState
    lr: 1.5e-4
    betas: [0.9, 0.95]
    weight_decay: 0.01
    capturable: false
    sched:
      name: LinearAnnealingWithWarmUp
      warmup_steps: 100
      max_steps: ${trainer.max_steps}

precision:
  type: mixed_precision

compiler_flags: --model-type transformer --distribution-strategy=llm-training
compiler_cache_url: ${oc.env:NEURON_COMPILE_CACHE_URL}
aync_exec_max_inflight_requests: 5 # Spelt as NxDT reads it.
bucket_size_collectives: 1024
neuron_rt_exec_timeout: 100
neuron_experimental_compress_rg: false

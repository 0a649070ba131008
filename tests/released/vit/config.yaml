_version_: 1
dataloader:
  test:
  - _target_: libai.data.build_nlp_test_loader
    dataset:
      _target_: tests.tiny.fields.Fields
      first: 100
      names:
      - images=image
      - labels=mixed
      size: 5
    num_workers: 0
  train:
    _target_: libai.data.build_nlp_train_loader
    dataset:
      _target_: tests.tiny.fields.Fields
      names:
      - images=image
      - labels=mixed
      size: 32
    num_workers: 0
dropout:
  p: 0.1
graph:
  auto_parallel:
    enable_auto_parallel_ignore_user_sbp_config: false
    enabled: false
    sbp_collector: false
    trunk_algo: true
  debug: -1
  enabled: true
  eval_graph:
    _target_: libai.models.utils.GraphBase
    is_train: false
  global_mode:
    enabled: false
  max_shapes: 8
  train_graph:
    _target_: libai.models.utils.GraphBase
    is_train: true
model:
  _target_: libai.models.VisionTransformer
  cfg:
    img_size: 4
    patch_size: 2
    in_chans: 2
    embed_dim: 12
    depth: 2
    num_heads: 3
    mlp_ratio: 4.0
    drop_rate: ${dropout.p}
    attn_drop_rate: ${dropout.p}
    drop_path_rate: ${dropout.p}
    num_classes: 3
    loss_func: null
    layernorm_eps: 1.0e-05
    activation: gelu
optim:
  _target_: oneflow.optim.AdamW
  betas:
    _tuple_:
    - 0.9
    - 0.999
  do_bias_correction: true
  eps: 1.0e-05
  lr: 0.003
  params:
    _target_: libai.optim.get_default_optimizer_params
    clip_grad_max_norm: 1.0
    clip_grad_norm_type: 2.0
    weight_decay_bias: 0.0
    weight_decay_norm: 0.0
  weight_decay: 0.01
train:
  activation_checkpoint:
    enabled: false
  amp:
    enabled: false
  checkpointer:
    allow_missing: null
    background: false
    chunk_bytes: null
    consolidated: false
    max_to_keep: 100
    period: 3
    save_dir: null
    save_model_after_n_epoch: null
    storage_options: null
  consumed_train_samples: 0
  consumed_valid_samples: 0
  dist:
    custom_pipeline_stage_id: null
    data_parallel_size: null
    device_type: null
    pipeline_chunks: 2
    pipeline_num_layers: null
    pipeline_parallel_size: 1
    pipeline_schedule: 1f1b
    pipeline_trace_iter: null
    sequence_parallel: false
    tensor_parallel_size: 1
  evaluation:
    allow_initial_weights: false
    enabled: true
    eval_after_n_epoch: null
    eval_iter: 100000.0
    eval_metric: cls_loss
    eval_mode: min
    eval_period: 3
    evaluator:
      _target_: libai.evaluation.PPLEvaluator
  global_batch_size: 8
  input_placement_device: cuda
  load_weight: ''
  log_period: 1
  nccl_fusion_max_ops: 24
  nccl_fusion_threshold_mb: 16
  num_accumulation_steps: null
  output_dir: output/vit
  profile:
    enabled: false
    iters: 5
    start_iter: 3
  rdma_enabled: true
  sample:
    enabled: false
    prompt: "\n"
    temperature: 0.8
    tokens: 200
  scheduler:
    _target_: libai.scheduler.WarmupCosineLR
    alpha: 0.01
    warmup_factor: 0.001
    warmup_method: linear
  seed: 1234
  shrink_micro_batch: true
  start_iter: 0
  test_micro_batch_size: 4
  train_epoch: 0
  train_iter: 6
  train_micro_batch_size: 4
  train_samples: null
  wandb:
    enabled: false
    entity: null
    name: null
    project: libai
  warmup_ratio: 0.3
  zero_optimization:
    enabled: false
    stage: 1

_version_: 1
dataloader:
  test:
  - _target_: libai.data.build_nlp_test_loader
    dataset:
      _target_: tests.tiny.fields.Fields
      first: 100
      names:
      - encoder_input_ids=ids
      - decoder_input_ids=ids
      - encoder_attn_mask=square_mask
      - decoder_attn_mask=mask
      - encoder_decoder_attn_mask=mask
      - lm_labels=labels
      - loss_mask=scored
      size: 5
    num_workers: 0
  train:
    _target_: libai.data.build_nlp_train_loader
    dataset:
      _target_: tests.tiny.fields.Fields
      names:
      - encoder_input_ids=ids
      - decoder_input_ids=ids
      - encoder_attn_mask=square_mask
      - decoder_attn_mask=mask
      - encoder_decoder_attn_mask=mask
      - lm_labels=labels
      - loss_mask=scored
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
  enabled: false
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
  _target_: libai.models.T5ForPreTraining
  cfg:
    vocab_size: 65
    hidden_size: 16
    hidden_layers: 1
    decoder_layers: null
    num_attention_heads: 4
    head_size: null
    intermediate_size: 24
    embedding_dropout_prob: ${dropout.p}
    hidden_dropout_prob: ${dropout.p}
    attention_probs_dropout_prob: ${dropout.p}
    activation_dropout_prob: 0.0
    final_dropout_prob: 0.0
    max_position_embeddings: 12
    relative_attention_num_buckets: 0
    relative_attention_max_distance: 128
    initializer_range: 0.2
    norm: layer
    layernorm_eps: 1.0e-05
    bias: true
    scale_attention: true
    activation: gelu
    gated: false
    tie_word_embeddings: true
    scale_output: false
    apply_residual_post_layernorm: false
    amp_enabled: false
    bias_gelu_fusion: true
    bias_dropout_fusion: true
    scale_mask_softmax_fusion: true
    apply_query_key_layer_scaling: true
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
    enabled: true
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
    eval_metric: lm_loss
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
  output_dir: output/t5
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
  train_micro_batch_size: 8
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

# libai bench checkpoint configs/bench/checkpoint.yaml --name smoke
# Every scenario also runs the baseline. Without num_layers and hidden_size the model is the whole
# Llama-3.1-8B: 45 GiB of state, which ddp holds once for each rank.
common:
  model_id: Llama-3.1-8B
  rounds: 1
  baseline: {strategy: single, world_size: 1}

scenarios:
  - name: smoke  # 95 MiB of state
    scenario: checkpoint_write
    num_layers: 2
    hidden_size: 64
    variants: &strategies
      - {axis: strategy, strategy: ddp, world_size: 8}
      - {axis: strategy, strategy: fsdp_sharded, world_size: 8}
      - {axis: strategy, strategy: fsdp_full, world_size: 8}
      - {axis: strategy, strategy: model_parallel_sharded, world_size: 8, tensor_parallel_size: 4, data_parallel_size: 2}
      - {axis: strategy, strategy: model_parallel_full, world_size: 8, tensor_parallel_size: 4, data_parallel_size: 2}

  - name: write  # 0.8 GiB of state
    scenario: checkpoint_write
    rounds: 3
    num_layers: 4
    hidden_size: 512
    variants: *strategies

  - name: read
    scenario: checkpoint_read
    rounds: 3
    num_layers: 4
    hidden_size: 512
    variants: *strategies

  - name: cross_size
    scenario: checkpoint_read
    rounds: 3
    num_layers: 4
    hidden_size: 512
    variants:
      - {axis: cross_size, strategy: fsdp_sharded, setup_world_size: 4, world_size: 8}
      - {axis: cross_size, strategy: fsdp_sharded, setup_world_size: 8, world_size: 4}
      - axis: cross_size
        strategy: model_parallel_sharded
        setup_world_size: 8
        setup_tensor_parallel_size: 4
        setup_data_parallel_size: 2
        world_size: 4
        tensor_parallel_size: 2
        data_parallel_size: 2

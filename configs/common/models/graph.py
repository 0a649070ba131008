"""Static graph mode. The same run is eager with `enabled=False`, or where a graph cannot run the model."""

from omegaconf import DictConfig

from libai.config import LazyCall

graph = dict(
    enabled=True,
    required=False,
    debug=-1,
    max_shapes=8,
    train_graph=LazyCall("libai.models.utils.GraphBase")(is_train=True),
    eval_graph=LazyCall("libai.models.utils.GraphBase")(is_train=False),
    global_mode=dict(enabled=False),
    # Enabling this is refused.
    auto_parallel=dict(
        enabled=False,
        enable_auto_parallel_ignore_user_sbp_config=False,
        trunk_algo=True,
        sbp_collector=False,
    ),
)
graph = DictConfig(graph, flags={"allow_objects": True})

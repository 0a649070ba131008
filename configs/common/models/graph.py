"""Static graph mode. With `enabled=False` the same run is eager."""

from omegaconf import DictConfig

from libai.config import LazyCall

graph = dict(
    enabled=True,
    debug=-1,
    max_shapes=8,
    train_graph=LazyCall("libai.models.utils.GraphBase")(is_train=True),
    eval_graph=LazyCall("libai.models.utils.GraphBase")(is_train=False),
    # Enabling either of these is refused.
    global_mode=dict(enabled=False),
    auto_parallel=dict(
        enabled=False,
        enable_auto_parallel_ignore_user_sbp_config=False,
        trunk_algo=True,
        sbp_collector=False,
    ),
)
graph = DictConfig(graph, flags={"allow_objects": True})

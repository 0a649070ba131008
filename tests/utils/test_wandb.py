import json
import subprocess
import sys

import pytest

from libai.errors import ConfigError
from libai.utils.events import WandbWriter
from tests.ranks import launch_env
from tests.runs import column, train

# Nothing here may use the network: not to log, to report errors, or to ask what machine this is.
OFFLINE = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DISABLE_GIT="true")
OFFLINE |= {f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO", "VIEWER")}

READ = """
import json, sys
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore

store, rows, config = DataStore(), [], {}
store.open_for_scan(sys.argv[1])
for record in map(Record.FromString, iter(store.scan_data, None)):
    config |= {item.key: json.loads(item.value_json) for item in record.config.update}
    if record.HasField("history"):
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
print(json.dumps([rows, config]))
"""


def test_an_offline_run_gets_the_rows_and_the_config(tmp_path):
    env = OFFLINE | {f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CONFIG", "CACHE", "DATA")}
    options = "graph.enabled=False", "model.cfg.hidden_layers=1", "train.train_iter=3"
    train(tmp_path / "run", *options, "train.wandb.enabled=True", env=env)
    [log] = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    rows, config = json.loads(subprocess.check_output([sys.executable, "-c", READ, log], env=launch_env(env)))
    assert [(row["iteration"], row["total_loss"]) for row in rows] == list(
        enumerate(column(tmp_path / "run"))
    )
    assert len(rows) == 3 and config["optim.lr"] == 3e-3


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[wandb\]"):
        WandbWriter(tmp_path)

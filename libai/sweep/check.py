"""Checks every point's config as its run will, on the same ranks, and says what the sweep needs to know of each."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import xxhash

from libai import parallel
from libai.config import LazyConfig
from libai.config.nodes import escape
from libai.engine.planning import plan_for
from libai.engine.saved_config import as_saved
from libai.engine.startup import check_sections
from libai.errors import ConfigError, LibaiError
from libai.runtime import flow
from libai.sweep.grid import Point

# A change of these does not make a point another experiment.
_WITHOUT_EFFECT = {"train.output_dir", "train.time_limit_minutes"}


def main() -> None:
    """The argument is a file of `config`, `overrides`, `points` and `script`. Its `.checked` twin gets the results."""
    request = Path(sys.argv[1])
    asked = json.loads(request.read_text())
    if script := asked["script"]:
        sys.path.insert(
            0, str(Path(script).resolve().parent)
        )  # as in a run: the config may import from there
    results = []
    for point in map(Point, asked["points"]):
        try:
            results.append(_check(asked["config"], asked["overrides"], point, script))
        except LibaiError as error:
            raise ConfigError(
                f"Nothing has run, because of the point {' '.join(point.overrides)}. {error}"
            ) from None
    if parallel.is_main_process():
        request.with_suffix(".checked").write_text(json.dumps(results))


def _check(config: str, overrides: list[str], point: Point, script: str | None) -> dict[str, Any]:
    flow.manual_seed(0)  # as in a run, so that a module which the config builds is the same each time
    cfg = LazyConfig.apply_overrides(LazyConfig.load(config), [*overrides, *point.overrides])
    check_sections(cfg, trains=True)
    plan_for(cfg)
    train, evaluation = cfg.train, cfg.train.evaluation
    saved = {key: value for key, value in as_saved(cfg).items() if key not in _WITHOUT_EFFECT}
    if script:
        saved["--script"] = os.path.relpath(script)
    digest = xxhash.xxh64_hexdigest(json.dumps(saved, sort_keys=True, default=str).encode())
    folders = [f"train.output_dir={escape(str(Path(train.output_dir, point.name)))}"]
    if (
        store := train.checkpointer.save_dir
    ):  # by the digest too, so that no other config's checkpoints lie there
        folders.append(
            f"train.checkpointer.save_dir={escape(str(store).rstrip('/'))}/{point.name}.{digest[:8]}"
        )
    return dict(
        root=str(train.output_dir),
        folders=folders,
        digest=digest,
        metric=evaluation.eval_metric if evaluation.enabled else None,
        mode=evaluation.eval_mode,
    )

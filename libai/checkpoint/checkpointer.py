"""The face of the package: a model, the objects saved with it, and their folder."""

import logging
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from omegaconf import OmegaConf

from libai.checkpoint import loading
from libai.checkpoint.background import BackgroundSave, Snapshot
from libai.checkpoint.catalog import LAST, Catalog
from libai.checkpoint.claim import FileLock, Lease, claim
from libai.checkpoint.manifest import MAX_CHUNK_BYTES
from libai.checkpoint.objects import kind_of, require_savable
from libai.checkpoint.outcome import DamagedCheckpointError, gather, on_main, together
from libai.checkpoint.saving import Save
from libai.checkpoint.store import open_store, protocol_of, redact
from libai.errors import CheckpointError, ConfigError
from libai.optim.history import history_of
from libai.runtime import nn
from libai.utils import first_write

logger = logging.getLogger(__name__)
DEFAULT_CHUNK_BYTES = 32 << 20
_BEST = "model_best"


def _patterns(allow_missing: Any) -> list[str]:
    if allow_missing is None or isinstance(allow_missing, bool):
        return ["*"] if allow_missing else []
    single = isinstance(allow_missing, str) or not isinstance(allow_missing, Iterable)
    patterns = [allow_missing] if single else list(allow_missing)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"allow_missing is {allow_missing!r}. Give True, or patterns such as ['head.*'].")
    return patterns


def _check_name(name: str) -> None:
    if not isinstance(name, str) or name.strip() != name or name in ("", ".", "..", LAST) or "/" in name:
        raise CheckpointError(f"{name!r} cannot name a checkpoint. Give a plain folder name.")


class Checkpointer:
    """Saves and loads a model with its optimizer, scheduler and any objects that have a `state_dict`.

    Every rank calls each method, and all get the same result or the same `CheckpointError`.

    Args:
        save_dir: a path or an fsspec URL.
        save_to_disk: False on all ranks turns `save` off.
        consolidated: rank 0 writes one file of whole tensors, instead of each rank its own shards.
        background: `save` returns once the state is copied; see `wait` and `poll`.
        chunk_bytes: the most that is moved or checksummed as one piece.
        storage_options: for the URL's file system, such as its endpoint and credentials.
        allow_missing: glob patterns (or True) for weights that may be absent or of another shape on loading.
    """

    def __init__(
        self,
        model: nn.Module,
        save_dir: str | os.PathLike = "",
        *,
        save_to_disk: bool = True,
        consolidated: bool = False,
        background: bool = False,
        chunk_bytes: int | None = DEFAULT_CHUNK_BYTES,
        storage_options: Mapping[str, Any] | None = None,
        allow_missing: bool | Sequence[str] = (),
        **checkpointables: Any,
    ) -> None:
        self.model, self.save_dir, self._save_to_disk = model, os.fspath(save_dir or ""), save_to_disk
        self.consolidated, self.background = consolidated, background
        self.chunk_bytes = DEFAULT_CHUNK_BYTES if chunk_bytes is None else chunk_bytes
        if type(self.chunk_bytes) is not int or not 8 <= self.chunk_bytes <= MAX_CHUNK_BYTES:
            raise ConfigError(
                f"chunk_bytes is {chunk_bytes!r}. Give a whole number from 8 to {MAX_CHUNK_BYTES}."
            )
        self.allow_missing = _patterns(allow_missing)
        # Whether loading also gives the model the attributes that changed in training, as scoring needs.
        self.loads_attributes = False
        # Whether loading gives the model the average of its weights (`train.ema`) in place of the last ones.
        self.loads_average = False
        self.checkpointables: dict[str, Any] = {}
        for name, obj in checkpointables.items():
            if obj is not None:
                self.add_checkpointable(name, obj)
        plain: Any = (
            OmegaConf.to_object(storage_options) if OmegaConf.is_config(storage_options) else storage_options
        )
        self._storage_options = dict(plain or {})
        self._catalog = Catalog(open_store(self.save_dir, self._storage_options)) if self.save_dir else None
        self._claim: FileLock | Lease | None = None  # rank 0's
        self._claimed = False
        self._saves: bool | None = None
        self._snapshot = Snapshot()
        self._pending: BackgroundSave | None = None

    def add_checkpointable(self, name: str, obj: Any) -> None:
        """Save `obj` too. Add it before loading, or it does not get its state back."""
        if name in ("model", "extra") or self.checkpointables.get(name, obj) is not obj:
            raise CheckpointError(f"The name {name!r} is taken. Give this checkpointable another.")
        if kind_of(name, obj) == "optimizer":
            history_of(obj, self.model)  # what changes from now on is saved
        self.checkpointables[name] = obj

    def claim(self, *, resume: bool, leaving: Collection[str] = ()) -> None:
        """Take the folder for this run. Refused if a live run has it, or a fresh run finds it used.

        `leaving` names the entries that the caller will move away before the first save.
        """
        self._join()
        catalog = self._folder()

        def take() -> None:
            self._claim = self._claim or claim(catalog.store)
            if not resume and not leaving:
                first_write.announce(self.save_dir)
            catalog.scan()
            staying = [
                name
                for name, record in catalog.records.items()
                if name not in leaving and not (record.damage and LAST in leaving and name == catalog.last())
            ]
            if staying and not resume:
                raise CheckpointError(
                    f"{catalog.store.show()} already holds checkpoints, such as {max(staying)}. Pass "
                    "--resume to continue that run, or set another `train.checkpointer.save_dir`."
                )

        on_main(take)
        self._claimed = True

    def save(self, name: str, tag_last: bool = True, **extra: Any) -> None:
        """Write the checkpoint `name`, replacing any of that name. `iteration=` is the update just finished.

        Resuming passes over it if `tag_last` is False or the name starts with `model_best`.
        """
        _check_name(name)
        if not isinstance(extra.get("iteration", 0), Integral):
            raise CheckpointError(f"iteration is {extra['iteration']!r}, and must be a whole number.")
        self._join()
        if self._saves is None:
            # Scripts often pass `save_to_disk=is_main_process()`, yet every rank has shards to write.
            self._saves = any(gather(lambda: self._save_to_disk))
            on_main(lambda: first_write.announce(self.save_dir))
            first_write.announce(self.save_dir)  # The other ranks' turn, now that rank 0 has made room.
        if not self._saves:
            return
        if not self._claimed:
            self.claim(resume=True)
        save = Save(
            self._folder(),
            self._claim,
            name,
            self._objects(),
            extra,
            resumable=tag_last and not name.startswith(_BEST),
            consolidated=self.consolidated,
            chunk_bytes=self.chunk_bytes,
        )
        if self.background:
            self._pending = save.start(self._snapshot)
        else:
            save.run()

    def rehearse(self) -> None:
        """Raise now if a save would refuse the type of some state. Nothing is written. Every rank must call this."""
        is_stock = getattr(self.save, "__func__", None) is Checkpointer.save  # a user's may hold anything
        if any(gather(lambda: self._save_to_disk and is_stock)):
            gather(lambda: require_savable(self._objects()))

    def wait(self) -> None:
        """Return once a background save is complete, or raise its error.

        While a later exception is on its way out, as through `finally`, the other ranks may be anywhere.
        Meeting them would hang, so this only gives the save a moment, and the next call reports on it.
        """
        if self._pending is not None and self._pending.interrupted():
            self._pending.linger()
        else:
            self._join()

    def poll(self) -> None:
        """Raise if this rank's part of a background save has failed. It neither waits nor communicates."""
        if self._pending is not None:
            self._pending.check()

    def load(self, path: str | os.PathLike, checkpointables: Sequence[str] | None = None) -> dict[str, Any]:
        """Fill the model, and the named checkpointables (all by default), from the checkpoint at `path`.

        Returns the extras given to `save`. Unless `checkpointables` is empty, `iter` is the next iteration.
        """
        if not (path := os.fspath(path or "")):
            logger.info("No checkpoint is named, so the model keeps its initial weights.")
            return {}
        self._join()
        started, own = time.monotonic(), protocol_of(self.save_dir) in (None, protocol_of(path))
        store = together(lambda: open_store(path, self._storage_options if own else None))
        extra = loading.load(
            store,
            self._objects(),
            checkpointables,
            self.allow_missing,
            self.loads_attributes,
            self.loads_average,
        )
        weights_only = checkpointables is not None and len(checkpointables) == 0
        if "iteration" in extra and not weights_only:
            extra["iter"] = extra["iteration"] + 1
        what = "the weights of" if weights_only else "checkpoint"
        logger.info("Loaded %s %s (%.2f s).", what, store.show(), time.monotonic() - started)
        return extra

    def resume_or_load(self, path: str | os.PathLike | None = "", *, resume: bool = True) -> dict[str, Any]:
        """Resume from the newest good checkpoint; with none, or no `resume`, load `path`'s weights."""
        if resume and self._catalog is not None:
            if (extra := self._resume(self._catalog)) is not None:
                return extra
            start = f"the weights of {redact(os.fspath(path))}" if path else "the initial weights"
            logger.info(
                "No checkpoint in %s to resume from; starting afresh from %s.", redact(self.save_dir), start
            )
        return self.load(path, checkpointables=[]) if path else {}

    def has_checkpoint(self) -> bool:
        """Whether there is anything for `resume_or_load` to resume from or to complain about."""
        return any(self._survey()[:2])

    def get_checkpoint_file(self) -> str:
        """The path of the newest complete checkpoint, or "" if there is none."""
        names = self._survey()[0]
        return self._folder().store.url(names[0]) if names else ""

    def tag_last_checkpoint(self, name: str) -> None:
        """Make `name` the checkpoint that resuming tries first, as if it had just been saved."""
        catalog = self._holding(name)
        on_main(lambda: catalog.promote(name))

    def delete(self, name: str) -> None:
        catalog = self._holding(name)
        on_main(lambda: catalog.delete(name))

    def keep(self, prefix: str, count: int) -> None:
        """After each save, delete all but the newest `count` checkpoints named `<prefix>_<7 digits>`."""
        self._folder().limits[prefix] = count

    def _join(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.join()

    def _objects(self) -> dict[str, Any]:
        return {"model": self.model, **self.checkpointables}

    def _folder(self) -> Catalog:
        if self._catalog is None:
            raise CheckpointError("This Checkpointer has no save_dir, so it can only load.")
        return self._catalog

    def _holding(self, name: str) -> Catalog:
        _check_name(name)
        self.claim(resume=True)
        catalog = self._folder()
        if not on_main(lambda: name in catalog.records):
            raise CheckpointError(f"There is no checkpoint {catalog.store.show(name)}.")
        return catalog

    def _survey(self) -> tuple[list[str], list[str], str | None]:
        """The checkpoints to try, newest first; what is wrong with the others; and the tagged one."""
        if (catalog := self._catalog) is None:
            return [], [], None
        self._join()

        def look() -> tuple[list[str], list[str], str | None]:
            catalog.scan()
            damage = [
                r.damage for name, r in catalog.records.items() if r.damage and not name.startswith(_BEST)
            ]
            return catalog.newest_first(), damage, catalog.last()

        return on_main(look)

    def _resume(self, catalog: Catalog) -> dict[str, Any] | None:
        names, damage, last = self._survey()
        for fault in damage:
            logger.warning("Passing over a damaged checkpoint: %s", fault)
        if last in names[1:]:
            logger.info("%s names %s, but %s is complete and newer.", LAST, last, names[0])
        for name in names:
            try:
                return self.load(catalog.store.url(name))
            except DamagedCheckpointError as error:
                logger.warning("Passing over a damaged checkpoint: %s", error)
                catalog.mark_damaged(name, str(error))
                damage.append(str(error))
        if damage:
            raise CheckpointError(
                "\n  ".join([f"Every checkpoint in {catalog.store.show()} is damaged:", *damage])
                + "\nRestore one from a copy, or start a new run in another folder."
            )
        return None

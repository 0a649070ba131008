"""The checkpoints of one folder: which exist, which is newest, and which may go. Only rank 0 uses this."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from libai.checkpoint import manifest as manifests
from libai.checkpoint.manifest import DATA_FILE, MANIFEST, Manifest
from libai.checkpoint.original import PICKLE
from libai.checkpoint.outcome import DamagedCheckpointError
from libai.checkpoint.store import PARTIAL, Store
from libai.errors import CheckpointError
from libai.files import decode

logger = logging.getLogger(__name__)

LAST = "last_checkpoint"
_NUMBERED = re.compile(r"(.*)_(\d{7,})")
RECEIPT = ".receipt"  # appended to a data file's name by a background save


def _is_ours(file: str) -> bool:
    file = file.removesuffix(PARTIAL)
    return file == MANIFEST or bool(DATA_FILE.fullmatch(file.removesuffix(RECEIPT)))


def _strays(files: Iterable[str], manifest: Manifest) -> list[str]:
    return [file for file in files if _is_ours(file) and file != MANIFEST and file not in manifest.files]


@dataclass
class Record:
    sequence: int = 0
    resumable: bool = True
    damage: str | None = None
    strays: Sequence[str] = ()  # left by a replacement that was cut off


class Catalog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.limits: dict[str, int] = {}  # how many numbered checkpoints of each prefix to keep
        self.records: dict[str, Record] = {}
        self._cut_off: set[str] = set()
        self._bad_data: dict[tuple[str, int], str] = {}

    def scan(self) -> None:
        self.records = {}
        self._cut_off = {name for name in self._folders() if self._examine(name)}
        if (last := self.last()) is not None and last not in self.records:
            damage = f"{self.store.show(LAST)} names {last!r:.80}, which is missing or has no {MANIFEST}."
            if PICKLE in self.store.list(f"{last}/model"):
                raise CheckpointError(
                    f"{self.store.show()} holds a run of the original LiBai, which cannot be resumed. To start "
                    f"from its weights, set train.load_weight={self.store.show(last)} and use another folder."
                )
            self.records[last] = Record(damage=damage)
            self._cut_off.discard(last)

    def _refresh(self) -> None:
        """Notice what a user or another Checkpointer has done since, without reading every manifest again."""
        folders = self._folders()
        self.records = {name: record for name, record in self.records.items() if name in folders}
        for name in (folders - self.records.keys()) | (folders & {self.last()}):
            if not self._examine(name):
                self._cut_off.discard(name)

    def _folders(self) -> set[str]:
        return {name for name, size in self.store.list().items() if size is None} - {"lost+found"}

    def _examine(self, name: str) -> bool:
        """Record the folder if it is a checkpoint. True if it is a save that was cut off."""
        files = self.store.list(name)
        has_data = any(_is_ours(file) for file in files if file != MANIFEST)
        try:
            found = manifests.read(self.store, f"{name}/{MANIFEST}") if MANIFEST in files else None
        except DamagedCheckpointError as error:
            if has_data:  # otherwise it is some other program's manifest.json
                self.records[name] = Record(damage=str(error))
            return False
        if found is not None:
            damage = self._bad_data.get((name, found.sequence))
            self.records[name] = Record(found.sequence, found.resumable, damage, _strays(files, found))
        return found is None and (has_data or (not files and bool(_NUMBERED.fullmatch(name))))

    def last(self) -> str | None:
        text = self.store.read(LAST, 1024) or b""
        return decode(text, "replace").strip().rstrip("/").rpartition("/")[2] or None

    def _tag(self, name: str) -> None:
        self.store.publish(LAST, name.encode())

    def newest_first(self) -> list[str]:
        """The checkpoints that a run may resume from, as far as their manifests tell."""
        names = [name for name, record in self.records.items() if record.resumable and not record.damage]
        return sorted(names, key=lambda name: (self.records[name].sequence, name), reverse=True)

    def mark_damaged(self, name: str, damage: str) -> None:
        if record := self.records.get(name):
            record.damage = self._bad_data[name, record.sequence] = damage

    def commit(self, name: str, manifest: Manifest) -> None:
        """Make the data files that `manifest` lists the checkpoint `name`, in place of any before it."""
        self._refresh()
        listing = self.store.list(name)
        for file, size in manifest.files.items():
            if listing.get(file) != size:
                raise CheckpointError(
                    f"Rank 0 does not see {self.store.show(f'{name}/{file}')} as it was written. A sharded "
                    "checkpoint needs a folder that all ranks share."
                )
        self._publish(name, manifest)
        self.records[name].strays = _strays(listing, manifest)
        for folder, record in self.records.items():
            for file in record.strays:
                self.store.remove(f"{folder}/{file}")
            record.strays = ()
        if manifest.resumable:
            self._prune(name)

    def promote(self, name: str) -> None:
        if (manifest := manifests.read(self.store, f"{name}/{MANIFEST}")) is None:
            raise CheckpointError(f"{self.store.show(name)} has no {MANIFEST}.")
        manifest.resumable = True
        self._publish(name, manifest)

    def _publish(self, name: str, manifest: Manifest) -> None:
        manifest.sequence = 1 + max((record.sequence for record in self.records.values()), default=0)
        data = manifests.dumps(manifest)
        manifests.loads(data, f"The new {self.store.show(f'{name}/{MANIFEST}')}")
        self.store.publish(f"{name}/{MANIFEST}", data)
        self.records[name] = Record(manifest.sequence, manifest.resumable)
        self._cut_off.discard(name)
        if manifest.resumable:
            self._tag(name)

    def begin(self, name: str) -> None:
        """Until its commit a save counts as cut off, so that the next one clears up if it fails."""
        if name not in self.records:
            self._cut_off.add(name)

    def delete(self, name: str) -> None:
        """The tag moves first and the manifest goes next, so a kill leaves only a cut-off save."""
        if name == self.last():
            others = [other for other in self.newest_first() if other != name]
            self._tag(others[0]) if others else self.store.remove(LAST)
        for file in sorted(filter(_is_ours, self.store.list(name)), key=lambda file: file != MANIFEST):
            self.store.remove(f"{name}/{file}")
        self.store.remove_empty_folder(name)
        self.records.pop(name, None)
        self._cut_off.discard(name)

    def _prune(self, newest: str) -> None:
        doomed = sorted(self._cut_off)
        for prefix, limit in self.limits.items():
            numbers = {
                name: int(match[2])
                for name in self.records
                if (match := _NUMBERED.fullmatch(name)) and match[1] == prefix
            }
            good = [name for name in self.newest_first() if name in numbers]
            doomed += good[limit:]
            if len(good) >= limit:  # a damaged one takes no place, and goes when a good one would have
                oldest = min(numbers[name] for name in good[:limit])
                doomed += [name for name in numbers if self.records[name].damage and numbers[name] < oldest]
        for name in doomed:
            if name != newest:
                self.delete(name)

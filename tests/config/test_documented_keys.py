"""Every key in configs/common is in the manual, under the heading of its section."""

import re
from pathlib import Path

import pytest

from libai.config import LazyConfig
from libai.config.nodes import unresolved

ROOT = Path(__file__).resolve().parents[2]
COMMON = ROOT / "configs" / "common"
# Augmentation is a matter of each transform's own arguments.
NOT_ENTERED = {"transform", "mixup_func", "train_aug", "test_aug"}


def keys(value):
    for key, item in value.items() if isinstance(value, dict) else ():
        if key != "_target_":
            yield key
        if key not in NOT_ENTERED:
            yield from keys(item)
    for item in value if isinstance(value, list) else ():
        yield from keys(item)


def documented(heading):
    """The words in backticks in the parts of the page whose heading matches."""
    parts = re.split(r"^## ", (ROOT / "docs/config-keys.md").read_text(), flags=re.M)
    text = "".join(part for part in parts if re.match(heading, part, re.I))
    if heading == "`train":
        text += (ROOT / "docs/checkpoints.md").read_text().split("## Settings")[1].split("\n## ")[0]
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


@pytest.mark.parametrize(
    "folder", [".", "data", "models", "models/vit", "models/swin", "models/swinv2", "models/resmlp"]
)
def test_every_shipped_key_is_documented(folder):
    missing = set()
    for file in sorted((COMMON / folder).glob("*.py")):
        for name, section in unresolved(LazyConfig.load(file)).items():
            if name not in NOT_ENTERED and "cfg" not in section:  # a model's keys are in the file's `cfg`
                heading = (
                    f"`model.cfg` of .*{file.stem.split('_')[0].rstrip('B')}" if name == "cfg" else f"`{name}"
                )
                missing |= {f"{file.name}: {name}: {key}" for key in set(keys(section)) - documented(heading)}
    assert not missing, "Add to docs/config-keys.md:\n" + "\n".join(sorted(missing))

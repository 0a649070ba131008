"""Read documents from JSON lines or text, one at a time, and cut them into sentences."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from libai.errors import DataError
from libai.utils.json_files import without_repeats
from libai.utils.text_files import MAX_LINE, TextFile

_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_TABLE_ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx")
# Joining files leaves byte-order marks at the starts of lines, and DOS ends a file with Ctrl-Z.
_MARKS = "\ufeff\x1a"
_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]]*(?=[^\S\n]+(\S))|[。！？]+[”’」』）]*|(?<=\S)(?=[^\S\n]*\n)""")
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs|No|Fig|e\.g|i\.e)\.\Z")


class Record(NamedTuple):
    """A document as it stands in a file: a line of JSON, or plain text."""

    place: str
    content: str
    is_json: bool

    def texts(self, keys: Sequence[str]) -> list[str]:
        """The text under each key."""
        if not self.is_json:
            if len(keys) > 1:
                raise DataError(
                    f"{self.place}: plain text cannot supply the keys {', '.join(keys)}. Give one."
                )
            return [self.content]
        row = self._row()
        for key in keys:
            if key not in row:
                raise DataError(
                    f"{self.place}: there is no key {key!r}, only {list(row)!r:.200}. Choose one with --json-keys."
                )
            if not isinstance(row[key], str):
                raise DataError(
                    f"{self.place}: {key!r} is {json.dumps(row[key]):.60}, not text. Mend the line."
                )
        return [row[key] for key in keys]

    def _row(self) -> dict[str, Any]:
        try:
            row = json.loads(self.content, object_pairs_hook=without_repeats, strict=False)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON ({error.msg}, column {error.colno})"
        except (ValueError, RecursionError) as error:
            problem = f"this cannot be read ({error})"
        else:
            if isinstance(row, dict):
                return row
            problem = "this is not a JSON object"
        remedy = "For plain text, pass --input-format lines"
        if self.content.lstrip().startswith("["):
            remedy = "`jq -c '.[]'` turns an array into such lines"
        raise DataError(
            f'{self.place}: {problem}. Each line must be one whole object, such as {{"text": "..."}}. '
            f"{remedy}.\n    {self.content!r:.100}"
        )


def read_records(file: TextFile, kind: str, keep_newlines: bool = False) -> Iterator[Record]:
    """The documents of a file, without blank ones. `kind` is the --input-format."""
    kind = _guess(file) if kind == "auto" else kind
    lines: list[str] = []
    first = size = 0

    def record() -> Record:
        content = "\n".join(lines) + "\n" * (keep_newlines or kind == "files")
        lines.clear()
        return Record(f"{file}, line {first}", content, kind == "json")

    for number, line in enumerate(file.lines(), 1):
        line = line.strip(_MARKS)
        if line.strip() or (lines and kind == "files"):
            if not lines:
                first, size = number, 0
            lines.append(line)
            if (size := size + len(line) + 1) > MAX_LINE + 1:
                raise DataError(
                    f"{file}, line {first}: this document is over {MAX_LINE:,} characters long. Split it, or "
                    "pass --input-format lines."
                )
        if lines and (kind in ("json", "lines") or (kind == "paragraphs" and not line.strip())):
            yield record()
    if lines:
        yield record()


def _guess(file: TextFile) -> str:
    name = str(file).lower()
    if name.endswith(_TABLE_ENDINGS):
        raise DataError(
            f"{file} is a table. Write its text column as JSON lines, or pass --input-format lines."
        )
    if name.endswith(_JSON_ENDINGS):
        return "json"
    with closing(file.lines()) as lines:  # type: ignore[type-var]
        first = next((line for line in lines if line.strip()), "")
    return "json" if re.match(r'\s*\{\s*"', first) else "lines"


def split_sentences(text: str, keep_newlines: bool = False) -> list[str]:
    """Cut at line ends, and after closing punctuation unless a small letter follows or it ends an abbreviation.

    Spaces stay with the sentence after them, where a byte-level vocabulary expects them. Line ends become
    one space unless they are kept.
    """
    cuts = [0]
    for match in _SENTENCE_END.finditer(text):
        end, following = match.end(), match[1]
        goes_on = following and (following.islower() or _ABBREVIATION.search(text, max(0, end - 5), end))
        if end > cuts[-1] and not goes_on:
            cuts.append(end)
    if len(cuts) > 1 and not text[cuts[-1] :].strip():
        cuts.pop()
    sentences = [text[a:b] for a, b in zip(cuts, [*cuts[1:], len(text)], strict=True) if a < b]
    if keep_newlines:
        return sentences
    return [" " * (bool(n) and one[0].isspace()) + one.strip() for n, one in enumerate(sentences)]

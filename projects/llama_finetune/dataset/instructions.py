"""Prompts and responses for a language model, of which only the responses are scored."""

import logging

from libai.data.structures import UNSCORED, instance_from_arrays, padded
from libai.data.tables import read_table
from libai.errors import ConfigError
from libai.runtime import flow

logger = logging.getLogger("libai.project")

USUAL_COLUMNS = [
    ("instruction", "input", "output"),
    ("instruction", "input", "response"),
    ("instruction", "context", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
]


class InstructionDataset(flow.utils.data.Dataset):
    """The last of `columns` is the response. The others, with a blank line between them, are the prompt."""

    deterministic = True

    def __init__(self, path, tokenizer, prompt_format, max_seq_length, columns=None):
        if "{prompt}" not in prompt_format:
            raise ConfigError(
                f"prompt_format={prompt_format!r} needs {{prompt}} where the row's prompt goes."
            )
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer has no eos_token to end a response with. Give it one.")
        if columns is not None and len(columns) < 2:
            raise ConfigError(f"columns={columns} must list the prompt's columns, then the response's.")
        self.max_seq_length, self.rows, cut = max_seq_length, [], 0
        table = read_table(path, USUAL_COLUMNS if columns is None else [columns])
        logger.info("%s: %d rows, columns %s", path, len(table.rows), list(table.columns))
        for row in table.rows:
            *parts, response = (table.text(row, column) for column in range(len(table.columns)))
            if not any(parts) or not response:
                raise table.error(row, "the prompt or the response is empty. Fill the row or remove it.")
            prompt = tokenizer.encode(prompt_format.replace("{prompt}", "\n\n".join(filter(None, parts))))
            if len(prompt) > max_seq_length:
                problem = (
                    f"the prompt alone has {len(prompt)} tokens. Raise max_seq_length, or remove the row."
                )
                raise table.error(row, problem)
            ids = [*prompt, *tokenizer.encode_corpus(response).tolist(), tokenizer.eos_token_id]
            cut += len(ids) > max_seq_length + 1
            self.rows.append((ids[: max_seq_length + 1], len(prompt)))
        if cut:
            logger.warning("%s: %d responses are cut at max_seq_length=%d.", path, cut, max_seq_length)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        (ids, prompt_length), length = self.rows[index], self.max_seq_length
        labels = padded(ids[1:], length, UNSCORED)
        labels[: prompt_length - 1] = UNSCORED  # the prompt's last token is the first to predict the response
        inputs = dict(
            input_ids=padded(ids[:-1], length, 0), attention_mask=padded([1] * len(ids[1:]), length, 0)
        )
        return instance_from_arrays(inputs, dict(labels=labels))

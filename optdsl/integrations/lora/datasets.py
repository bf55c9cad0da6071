"""Reads and validates the data sets before the model loads. mlx-lm tokenizes them."""

import hashlib
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from optdsl.diagnostics.errors import Error
from optdsl.integrations.lora.upstream import lm_datasets

_SPLITS = ("train", "valid", "test")
_MAX_FINGERPRINT_RECORDS = 100_000
_MAX_SAMPLE_RECORDS = 200


class BatchError(Error):
    """A batch has failed before it changed the weights or the optimizer's state."""


class TokenizerProxy:
    """Stands in for the tokenizer, which loads with the model after the data sets."""

    target: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


class TokenizedDataset(lm_datasets.CacheDataset):  # type: ignore[misc]
    """mlx-lm's cache of tokenized records, with errors that name the record."""

    def __init__(self, records: Any, name: str) -> None:
        super().__init__(records)
        self.records, self.name = records, name
        self.is_skipping = False
        """Return a placeholder for each record, so that skipped batches are not tokenized."""

    def __getitem__(self, index: int) -> Any:
        try:
            return ([0], 0) if self.is_skipping else super().__getitem__(index)
        except Exception as error:  # A chat template can raise any exception.
            raise BatchError(
                f"cannot tokenize record {index + 1} of {self.name}: {error}"
            ) from None

    def compute_fingerprint(self) -> str:
        """Return a digest of the record count and of evenly spaced records."""
        digest = hashlib.sha256(str(len(self)).encode())
        for index in self._sample_indices(_MAX_FINGERPRINT_RECORDS):
            digest.update(json.dumps(self.records[index], sort_keys=True, default=str).encode())
        return digest.hexdigest()

    def sample_max_length(self) -> int:
        """Tokenize evenly spaced records, and return the largest token count."""
        indices = self._sample_indices(_MAX_SAMPLE_RECORDS)
        return max((len(self[index][0]) for index in indices), default=0)

    def _sample_indices(self, max_count: int) -> range:
        return range(0, len(self), -(-len(self) // max_count) or 1)


def load_datasets(settings: SimpleNamespace, tokenizer: object) -> dict[str, TokenizedDataset]:
    """Return the data set of each split. An absent or unused one may be empty."""
    required = {"train": settings.train, "valid": settings.train, "test": settings.test}
    if settings.hf_dataset or not Path(settings.data).exists():
        splits = zip(_SPLITS, _download_datasets(settings, tokenizer), strict=True)
        datasets = {split: TokenizedDataset(x, f"the {split} split") for split, x in splits}
    else:
        if not (directory := Path(settings.data)).is_dir():
            raise Error(
                f"`data` is the file `{directory}`; expected a directory that contains"
                " train.jsonl, and optionally valid.jsonl and test.jsonl"
            )
        datasets = {}
        for split in _SPLITS:
            path = directory / f"{split}.jsonl"
            if required[split] and split != "valid" and not path.exists():
                raise Error(f"--{split} needs `{path}`, which does not exist")
            records = _read_records(path, settings) if required[split] and path.exists() else []
            dataset = records and lm_datasets.create_dataset(records, tokenizer, settings)
            datasets[split] = TokenizedDataset(dataset, f"`{path}`")
    for split, dataset in datasets.items():
        is_optional = not required[split] or (split == "valid" and not len(dataset))
        if len(dataset) < settings.batch_size and not is_optional:
            raise Error(
                f"{dataset.name} has {len(dataset)} records; expected at least `batch_size` ="
                f" {settings.batch_size}"
            )
    return datasets


def _download_datasets(settings: SimpleNamespace, tokenizer: object) -> Any:
    source = "`hf_dataset`" if settings.hf_dataset else f"`{settings.data}`"
    context = "" if settings.hf_dataset else f"`data` is {source}, which is not a directory, and "
    if not importlib.util.find_spec("datasets"):
        raise Error(f"{context}a Hugging Face data set needs a package: pip install datasets")
    try:
        return lm_datasets.load_dataset(settings, tokenizer)
    except Exception as error:  # `datasets` has no common base class for its errors.
        raise Error(f"{context}Hugging Face cannot load {source}: {error}") from None


def _read_records(path: Path, settings: SimpleNamespace) -> list[dict[str, Any]]:
    """Parse a JSON Lines file, which may have a byte order mark, CRLF and blank lines."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    records: list[dict[str, Any]] = []
    fields: Mapping[str, type] = {}
    try:
        with path.open(encoding=encoding) as file:
            for line_number, line in enumerate(file, 1):
                if text := line.lstrip("\ufeff").strip():
                    location = f"`{path}`, line {line_number}"
                    records.append(_parse_record(text, location))
                    fields = fields or _detect_fields(records[0], settings, location)
                    _check_fields(records[-1], fields, location)
    except UnicodeDecodeError as error:
        invalid_bytes = error.object[error.start : error.end]
        raise Error(
            f"`{path}` is not valid {error.encoding}: it has the bytes {invalid_bytes!r};"
            " save it as UTF-8"
        ) from None
    return records


def _parse_record(text: str, location: str) -> dict[str, Any]:
    expected = "expected one JSON object on each line"
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise Error(f"{location}: {error.msg} (column {error.colno}); {expected}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{location}: {error}; {expected}") from None
    if not isinstance(record, dict):
        raise Error(f"{location}: found a {type(record).__name__}; {expected}")
    return record


def _detect_fields(
    record: Mapping[str, Any], settings: SimpleNamespace, location: str
) -> dict[str, type]:
    """Return the fields of the format that mlx-lm's `create_dataset` selects for `record`."""
    text_format: dict[str, type] = {settings.text_feature: str}
    formats: list[dict[str, type]] = [
        {settings.prompt_feature: str, settings.completion_feature: str},
        {settings.chat_feature: list},
        text_format,
    ]
    fields = next((fields for fields in formats if fields.keys() <= record.keys()), None)
    if fields is None:
        expected = ", or ".join(" and ".join(map(repr, fields)) for fields in formats)
        raise Error(f"{location}: found the keys {list(record)!r:.200}; expected {expected}")
    if fields is text_format and settings.mask_prompt:
        raise Error(f"{location}: `mask_prompt` needs chat or completion records, not text")
    return fields


def _check_fields(record: Mapping[str, Any], fields: Mapping[str, type], location: str) -> None:
    for name, expected_type in fields.items():
        if name not in record:
            raise Error(f"{location}: the key {name!r} of the first record is missing")
        value = record[name]
        if expected_type is str and not isinstance(value, str):
            raise Error(f"{location}: {name!r} is {value!r:.100}; expected a string")
        if expected_type is list and not (
            isinstance(value, list)
            and value
            and all(isinstance(message, dict) and "role" in message for message in value)
        ):
            raise Error(
                f"{location}: {name!r} is {value!r:.100}; expected a list of objects that have"
                " a 'role'"
            )

"""Reading YAML, JSON and JSON Lines into plain values."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from gangd_schemas.errors import GangdError, quoted

MOST_FILE_BYTES = 256 * 2**20
MOST_NESTING = 64
MOST_VALUES_FROM_ALIASES = 1_000_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SPACE = re.compile(r"\s*")


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file's name, or a place in it, before any error."""
    try:
        yield
    except GangdError as error:
        raise GangdError(f"{place}: {error}" if place else str(error)) from None


def read_text(path: Path) -> str:
    """`-` is standard input, and a name that ends in .gz is unpacked."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with sys.stdin.buffer if str(path) == "-" else opener(path, "rb") as file:
            data: bytes = file.read(MOST_FILE_BYTES + 1)
        if len(data) > MOST_FILE_BYTES:
            raise GangdError(f"is over the limit of {MOST_FILE_BYTES // 2**20} MiB")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GangdError(f"is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise GangdError(getattr(error, "strerror", None) or str(error)) from None


def read_documents(path: Path) -> list[Any]:
    return parse_documents(read_text(path), must_be_json=path.suffix.lower() in _JSON_SUFFIXES)


def parse_documents(text: str, *, must_be_json: bool = False) -> list[Any]:
    """Empty documents are left out."""
    if text.lstrip()[:1] in ("{", "["):
        try:
            return list(_json_values(text))
        except RecursionError:
            raise GangdError(f"is nested more than {MOST_NESTING} deep") from None
        except ValueError as error:
            if must_be_json:
                raise GangdError(f"malformed JSON: {error}") from None
    try:
        _check_size(text)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        tabs = "; indent with spaces, not tabs" if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise GangdError(f"{line}malformed YAML: {error.problem}{tabs}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise GangdError(f"malformed YAML: {error}") from None


def _json_values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_pairs_hook=_without_repeats), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decoder.raw_decode(text, space.end())
        yield value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise GangdError(f"the key {quoted(key)} is repeated")
            seen.add(key)
    return mapping


def _check_size(text: str) -> None:
    """Measure a document before it is built, since aliases can make a small file enormous."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    count = from_aliases = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise GangdError(f"the alias *{event.anchor} holds itself")
            count += sizes.get(event.anchor, 0)
            from_aliases += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 64
            count += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        if len(open_nodes) > MOST_NESTING:
            raise GangdError(f"is nested more than {MOST_NESTING} deep")
        if from_aliases > MOST_VALUES_FROM_ALIASES:
            raise GangdError(f"its aliases expand to over {MOST_VALUES_FROM_ALIASES} values")


class _Loader(yaml.CSafeLoader):
    """Keeps as text whatever YAML would change: `no`, `007`, `1.10`, `1:30`, `2026-03-01`.

    The field that a value is for then decides what it means.
    """

    def faithful_scalar(self, node: yaml.ScalarNode) -> object:
        text = str(node.value)
        if text in ("true", "false"):
            return text == "true"
        if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
            return int(text)
        if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and str(float(text)) == text:
            return float(text)
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise GangdError(f"line {line}: the key {quoted(key.value)} is repeated")
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.faithful_scalar)

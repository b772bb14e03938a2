"""Fitting what people type to a schema: other letter case, `yes`, numbers where text belongs."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import inspect

from gangd_schemas.errors import GangdError, quoted
from gangd_schemas.wording import explain, type_info

_TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_WHOLE = re.compile(r" *[-+]?[0-9]{1,30}(\.0*)? *")


def plain(word: object) -> str:
    """`minAvailable`, `min-available` and `Min_Available` are one word."""
    return re.sub(r"[-_ ]", "", str(word)).lower()


def respell(word: Any, known: Iterable[str]) -> Any:
    wanted = plain(word) if isinstance(word, str) else None
    return next((name for name in known if plain(name) == wanted), word)


def convert(value: Any, schema: Any) -> Any:
    """Raises an error that has the path of the field."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError:
        value = _conform(value, type_info(schema))
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise explain(error, value, schema) from None


def _conform(value: Any, info: inspect.Type) -> Any:
    match info:
        case inspect.UnionType():
            return _conform_to_any(value, info.types)
        case inspect.StructType() if isinstance(value, dict):
            return _conform_fields(value, info)
        case inspect.DictType() if isinstance(value, dict):
            return {key: _conform(item, info.value_type) for key, item in value.items()}
        case inspect.CollectionType() if isinstance(value, list):
            return [_conform(item, info.item_type) for item in value]
        case inspect.LiteralType():
            return respell(value, map(str, info.values))
        case inspect.StrType() if isinstance(value, int | float):
            return str(value).lower()
        case inspect.BoolType() if isinstance(value, str):
            return _TRUTH.get(value.strip().lower(), value)
        case inspect.IntType() if isinstance(value, float | str) and _WHOLE.fullmatch(str(value)):
            return int(str(value).partition(".")[0])
    return value


def _conform_to_any(value: Any, options: Iterable[inspect.Type]) -> Any:
    numbers = (inspect.IntType, inspect.FloatType)
    takes_text = any(isinstance(option, inspect.StrType) for option in options)
    if takes_text and any(isinstance(option, numbers) for option in options):
        return value
    for option in options:
        value = _conform(value, option)
    return value


def _conform_fields(value: dict[Any, Any], info: inspect.StructType) -> dict[Any, Any]:
    fields = {field.encode_name: field.type for field in info.fields}
    conformed = {}
    for key, item in value.items():
        name = key if key in fields else respell(key, fields)
        if name in conformed:
            raise GangdError(f"the key {quoted(key)} is repeated")
        if name not in fields:
            conformed[name] = item
        elif item is not None:
            conformed[name] = _conform(item, fields[name])
    return conformed

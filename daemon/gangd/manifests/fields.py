"""Reading a mapping field by field, so that what was not read can be named."""

from collections.abc import Iterator
from typing import Any

from gangd.manifests.conform import convert, plain
from gangd.manifests.documents import located
from gangd_schemas.errors import GangdError, quoted, suggestion


class Fields:
    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict | None):
            where = f"{path}: " if path else ""
            raise GangdError(f"{where}expected a mapping of keys to values, not {quoted(value)}")
        self.path = path
        self._unread: dict[str, tuple[str, Any]] = {}
        for key, item in (value or {}).items():
            if plain(key) in self._unread:
                raise GangdError(f"{self.path_of(key)}: the key is repeated")
            self._unread[plain(key)] = (key, item)
        self._read: dict[str, tuple[str, Any]] = {}
        self._parts: list[Fields] = []

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def get(self, name: str, schema: Any = Any, default: Any = None) -> Any:
        _, value = self._read[name] = self._unread.pop(plain(name), (name, None))
        if value is None:
            return default
        with located(self.path_of(name)):
            return convert(value, schema)

    def unget(self, name: str) -> None:
        """Count a field as unread after all."""
        self._unread[plain(name)] = self._read.pop(name)

    def require(self, name: str, schema: Any = Any) -> Any:
        value = self.get(name, schema)
        if value is None:
            raise GangdError(f"{self.path_of(name)}: is missing")
        return value

    def part(self, name: str) -> "Fields":
        self._parts.append(Fields(self.get(name), self.path_of(name)))
        return self._parts[-1]

    def parts(self, name: str) -> list["Fields"]:
        items = self.get(name, list[Any], [])
        parts = [Fields(item, f"{self.path_of(name)}[{i}]") for i, item in enumerate(items)]
        self._parts += parts
        return parts

    def skip(self, *names: str) -> None:
        for name in names:
            self.get(name)

    def unread(self) -> Iterator[tuple[str, str]]:
        """The path of each field that says something, and advice on its spelling."""
        for key, value in self._unread.values():
            if value not in (None, {}):
                yield self.path_of(key), suggestion(key, self._read)
        for part in self._parts:
            yield from part.unread()

    def refuse_unread(self) -> None:
        for path, advice in self.unread():
            raise GangdError(f"{path}: unknown field{advice}")

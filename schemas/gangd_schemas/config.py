"""The scheduler config, in the one spelling that the log records."""

from typing import Any

from gangd_schemas.base import Part


class PluginConfig(Part, frozen=True):
    name: str
    arguments: dict[str, Any] = {}
    disabled: tuple[str, ...] = ()
    """The hooks on which this plugin has no opinion."""


class Config(Part, frozen=True):
    """Tiers only order plugins, so they are flattened."""

    actions: tuple[str, ...]
    plugins: tuple[PluginConfig, ...]

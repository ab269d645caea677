"""Changing and comparing nested settings by dotted key."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdigits.augmentation.config import Augment
from jaxdigits.errors import UserError, make_unknown_name_error
from jaxdigits.models.resnet import Backbone
from jaxdigits.optim.optimizers import Optimizer
from jaxdigits.optim.schedules import Schedule
from jaxdigits.recipes.custom_objects import describe_object
from jaxdigits.utils.config_types import Config


def _apply_override(config: Any, path: list[str], value: Any, key: str) -> Any:
    """Return a copy of `config` with `value` at `path`. `key` is the complete dotted key, for error messages."""
    if not path:
        if isinstance(config, Config) and isinstance(value, Mapping):  # a mapping changes only the keys that it has
            for name, item in value.items():
                config = _apply_override(config, [name], item, f"{key}.{name}")
            return config
        if isinstance(config, Optimizer | Schedule) and isinstance(value, str):
            return dataclasses.replace(config, name=value)  # type: ignore[arg-type]
        if isinstance(config, Backbone) and isinstance(value, str | os.PathLike):
            return config.with_weights(value)
        return type(config)() if isinstance(config, Augment | Schedule) and value is None else value
    name, *rest = path
    if type(config) is tuple and name.isdigit() and int(name) < len(config):
        index = int(name)
        return *config[:index], _apply_override(config[index], rest, value, key), *config[index + 1 :]
    if not isinstance(config, Config) or not dataclasses.is_dataclass(config):
        raise UserError(f"Cannot set '{key}': there is no '{name}' in {describe_object(config)}.")
    names = [field.name for field in dataclasses.fields(config)]
    if name not in names:
        for parent_name, child in vars(config).items():
            if isinstance(child, Config) and name in vars(child):
                raise UserError(f"Unknown recipe setting '{name}'. Did you mean '{parent_name}.{name}'?")
        prefix = key.removesuffix(".".join(path))
        raise make_unknown_name_error("recipe setting", prefix + name, [prefix + each for each in names])
    return dataclasses.replace(config, **{name: _apply_override(getattr(config, name), rest, value, key)})  # type: ignore[type-var]


def apply_overrides[T](config: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of `config` with the `changes`, by dotted key."""
    for key, value in changes.items():
        config = _apply_override(config, key.split("."), value, key)
    return config


def diff_configs(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each dotted key at which two nested dicts differ, with the old and the new value."""
    for key in {**old, **new}:
        old_value, new_value = old.get(key), new.get(key)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from diff_configs(old_value, new_value, f"{prefix}{key}.")
        elif old_value != new_value:
            yield f"{prefix}{key}", old_value, new_value

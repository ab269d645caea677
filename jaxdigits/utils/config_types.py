"""The base class and constrained types of recipe components, which pydantic validates when a recipe changes."""

from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Config:
    """The base of frozen dataclasses that form a recipe."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False, revalidate_instances="always")

    applicable_to: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For a component that is selected by `name`: maps a setting to the only names that use it."""

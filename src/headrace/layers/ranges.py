"""The ranges of a configuration's numbers, which msgspec checks as it reads them."""

from typing import Annotated, TypeAlias

from msgspec import Meta

Count: TypeAlias = Annotated[int, Meta(gt=0)]
Size: TypeAlias = Annotated[int, Meta(ge=0)]
Positive: TypeAlias = Annotated[float, Meta(gt=0)]
Fraction: TypeAlias = Annotated[float, Meta(gt=0, le=1)]
AboveOne: TypeAlias = Annotated[float, Meta(gt=1)]

"""The settings that settle an ambiguous file."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from ...errors import SettingError


class ReadOptions(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """The keywords of `read_dataset`, which describes them."""

    format: str | None = None
    encoding: Annotated[str, AfterValidator(lambda name: codecs.lookup(name).name)] | None = None
    delimiter: str | None = Field(None, pattern=r"^[^\x00\r\n]$")
    quote_char: str = Field('"', pattern=r"^[^\x00\r\n]?$")
    header_line: PositiveInt | None = None
    column_names: Sequence[str] | None = None
    decimal: Literal[".", ","] | None = None
    column_types: Mapping[str, Literal["text", "int", "float"]] = {}
    field: str | None = None
    footer_rows: NonNegativeInt | None = None
    readings: Mapping[str, str] = {}
    """No keyword, but how each column of an earlier file was read: as `text`, or with a decimal mark and delimiter."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingError("`{loc[0]}` can't be {input!r}. {msg}.".format(**error.errors()[0])) from None
        except LookupError as error:
            raise SettingError(f"`encoding` must be one such as 'cp1252': {error}.") from None

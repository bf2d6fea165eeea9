"""What an option is: a dataclass field that has a parser and a line of help."""

import dataclasses
from typing import Any

from ..errors import InputError
from .parsers import Parser, shown


def option(parse: Parser, help: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


def label(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def parsers_of(*kinds: Any) -> dict[str, Parser]:
    return {field.name: field.metadata["parse"] for kind in kinds for field in dataclasses.fields(kind)}


def parse_value(name: str, parse: Parser, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as accepted:
        raise InputError(f"{name} ({label(name)}) is {shown(value)}; it must be {accepted}") from None

"""Gathers what is wrong with some options, so that one attempt shows it all."""

import contextlib
from collections.abc import Iterator

from ..errors import InputError

MOST_SHOWN = 20


class Problems(list[str]):
    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def raise_any(self) -> None:
        distinct = list(dict.fromkeys(self))
        if len(distinct) == 1:
            raise InputError(distinct[0])
        if distinct:
            raise InputError("\n  ".join([f"{len(distinct)} problems:", *distinct[:MOST_SHOWN]]))

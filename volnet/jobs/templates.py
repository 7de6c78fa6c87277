"""Names with fields, such as `out/{name}_{t:03}.tif`. Any other braces stand for themselves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from volnet.errors import InputError

_FIELD = re.compile(r"\{(name|folder|threshold|t)\}|\{(t):0?([0-9])d?\}")


@dataclass(frozen=True)
class Template:
    """All fields are filled in at once, so that braces in a file's own name are never taken for one."""

    text: str
    values: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.filled()

    @property
    def fields(self) -> set[str]:
        return {match[1] or match[2] for match in _FIELD.finditer(self.text)}

    def given(self, values: Mapping[str, object]) -> "Template":
        return replace(self, values={**self.values, **values})

    def filled(self, **more: object) -> str:
        """A field without a value stays as it is."""
        values = {**self.values, **more}

        def fill(match: re.Match[str]) -> str:
            key = match[1] or match[2]
            return str(values[key]).zfill(int(match[3] or 0)) if key in values else match[0]

        return _FIELD.sub(fill, self.text)

    def by_threshold(self, thresholds: Sequence[float]) -> dict[float, str]:
        if len(thresholds) > 1 and "threshold" not in self.fields:
            raise InputError(
                f"There are {len(thresholds)} thresholds and one output, {self.text}. "
                "Put {threshold} in its name, as in 'labels_{threshold}.h5'."
            )
        return {
            each: self.filled(threshold=np.format_float_positional(each, trim="-")) for each in thresholds
        }

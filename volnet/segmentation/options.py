"""The options for segmenting, which `segment` and `evaluate` share: the method, and those of every method."""

from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass
from typing import Any

from volnet.errors import InputError
from volnet.geometry import split_numbers
from volnet.options import Option, Options, number, option
from volnet.segmentation.methods import METHODS
from volnet.segmentation.methods.base import DEFAULT_METHOD, Method
from volnet.volumes import Volume


def _parse_thresholds(given: Any) -> tuple[float, ...]:
    try:
        return tuple(dict.fromkeys(map(number(float, 0, 1), split_numbers(given))))
    except InputError as error:
        raise InputError(f"{error} It is an affinity, also for uint8 data.") from None


THRESHOLDS = Option(
    (),
    "One or more affinities from 0 to 1. A higher one merges less.",
    _parse_thresholds,
    "NUMBER[,...]",
    flag="--threshold",
    repeated=True,
)

_DECLARED = {name: each for kind in METHODS.values() for name, each in kind.declared().items()}


def _methods_with(name: str) -> list[str]:
    return [method for method, kind in METHODS.items() if name in kind.declared()]


def _field(name: str, declared: Option) -> Any:
    users = "" if name in Method.declared() else f"{', '.join(_methods_with(name))}: "
    return declared.field(help=users + declared.help)


MethodOptions = make_dataclass(
    "MethodOptions",
    [(name, Any, _field(name, declared)) for name, declared in _DECLARED.items()],
    bases=(Options,),
    namespace={"__module__": __name__},  # so that workers can unpickle it
    frozen=True,
)


@dataclass(frozen=True)
class SegmentingOptions(Options):
    method: str | None = option(
        None, f"How to segment.  [default: as the file states, else {DEFAULT_METHOD}]", choices=tuple(METHODS)
    )
    of_methods: Options = MethodOptions()

    def method_for(self, volume: Volume, thresholds: Sequence[float] = ()) -> Method:
        """The method and its options: the user's, else those that the volume states, else the defaults."""
        name, given = self.method or volume.info.attrs.get("method", DEFAULT_METHOD), self.of_methods.given()
        if str(name) not in METHODS:
            raise InputError(
                f'{volume.name} states the method "{name}", which volnet does not have. Give --method.'
            )
        for key in given:
            require_method(key, name, _methods_with(key))
        return METHODS[name](volume.info.voxel_size, **given).as_trained(volume, thresholds)


def require_method(key: str, method: str, allowed: Sequence[str]) -> None:
    if method not in allowed:
        raise InputError(
            f"--{key.replace('_', '-')} is an option of --method {' or '.join(allowed)}, "
            f"and the method is {method}. Leave it out, or change the method."
        )

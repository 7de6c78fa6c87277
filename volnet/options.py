"""Declare an option once. The command line, the Python function, the manual and the recipe follow from it.

@dataclass(frozen=True)
class InferOptions(Options):
    tta: bool = option(False, "Average over flips and transposes.", shapes=True)
    memory: int | None = MEMORY.field()  # one that several commands share
    runtime: Runtime = Runtime()  # a group, whose own options the user gives directly
"""

import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from volnet.errors import InputError, did_you_mean
from volnet.geometry import parse_triple
from volnet.machine import parse_bytes

T = TypeVar("T")
Parser = Callable[[Any], Any]
"""Makes an exact value from text or from a Python value, its own result included, or raises InputError."""


@dataclass(frozen=True)
class Option:
    """With neither `parse` nor `choices` it is a flag, which has a `--no-` form if its default is None.

    `flag` is its name on the command line, where that is not its field's. A `repeated` option may be given
    several times there, and `parse` gets them all. One that `shapes` the result is part of its recipe.
    """

    default: Any
    help: str
    parse: Parser | None = None
    metavar: str | None = None
    choices: Sequence[str] = ()
    flag: str | None = None
    repeated: bool = False
    shapes: bool = False

    def field(self, **changes: Any) -> Any:
        declared = dataclasses.replace(self, **changes)
        return dataclasses.field(default=declared.default, metadata={"option": declared})

    def flag_for(self, name: str) -> str:
        return self.flag or f"--{name.replace('_', '-')}"

    def exact(self, value: Any) -> Any:
        """None stands for an option that was left out."""
        if value is None:
            return self.default
        value = self.parse(value) if self.parse else value
        if self.choices and (value := str(value).lower()) not in self.choices:
            raise InputError(f'"{value}" is not a choice. {did_you_mean(value, self.choices)}')
        return value


def option(*args: Any, **kwargs: Any) -> Any:
    """A field of `Options`, from the arguments of `Option`."""
    return Option(*args, **kwargs).field()


@dataclass(frozen=True)
class Options:
    """Values that are checked and exact, however they were given."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if declared := field.metadata.get("option"):
                try:
                    object.__setattr__(self, field.name, declared.exact(getattr(self, field.name)))
                except InputError as error:
                    raise InputError(f"{declared.flag_for(field.name)}: {error}") from None
        self.check()

    def check(self) -> None:
        """Refuse options that do not go together."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From values by name, those of the groups included. Others are passed over."""
        values = {}
        for field in dataclasses.fields(cls):
            if isinstance(field.default, Options):
                values[field.name] = field.default.of(given)
            elif field.name in given:
                values[field.name] = given[field.name]
        return cls(**values)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {name: declared for name, declared, _ in _walk(cls)}

    def given(self) -> dict[str, Any]:
        """The values that are not their defaults, by name."""
        # They are compared as text, since NumPy takes None for float64 and compares arrays by element.
        return {name: value for name, declared, value in _walk(self) if repr(value) != repr(declared.default)}

    def shaping(self) -> dict[str, Any]:
        """The values for a recipe. Defaults are left out, so that a new option changes no fingerprint."""
        return {name: value for name, value in self.given().items() if self.declared()[name].shapes}


def _walk(options: Options | type[Options]) -> Iterator[tuple[str, Option, Any]]:
    for field in dataclasses.fields(options):
        if isinstance(value := getattr(options, field.name, None), Options):
            yield from _walk(value)
        elif "option" in field.metadata:
            yield field.name, field.metadata["option"], value


def takes(kind: type[Options]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give a function the options of `kind` as keywords. It receives them as one value, `options`."""

    def decorate(run: Callable[..., T]) -> Callable[..., T]:
        declared, signature = kind.declared(), inspect.signature(run)

        @functools.wraps(run)
        def function(*args: Any, **given: Any) -> T:
            return run(*args, options=kind.of(given), **{k: v for k, v in given.items() if k not in declared})

        own = [each for each in signature.parameters.values() if each.name != "options"]
        for name, each in declared.items():
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default))
        function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        listed = "".join(f"\n  {name}: {each.help}" for name, each in declared.items())
        function.__doc__ = f"{inspect.getdoc(run)}\n\nOptions:{listed}"
        return function

    return decorate


def number(kind: type[int] | type[float], least: float = 0, most: float = math.inf) -> Parser:
    """A parser of finite numbers in a range."""
    bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"

    def parse(value: Any) -> Any:
        try:
            if least <= (found := kind(value)) <= most and float(found) == float(value) < 2**63:
                return found
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(f'"{value}" will not do. Give a {"whole " * (kind is int)}number {bounds}.')

    return parse


def text(value: Any) -> Any:
    """A parser of free text, which is nearly always a name. An array in a volume's place is passed on."""
    if not isinstance(value, str | os.PathLike):
        return value
    if value == "":  # as in --mask "$MASK", which must not pass for no mask
        raise InputError("it is empty. Is a shell variable not set?")
    return os.path.expanduser(value)  # noqa: PTH111 - bash leaves the ~ of --out=~/run, and pathlib's may raise


OVERWRITE = Option(False, "Compute anew, and replace the output, finished or not.")
THREADS = Option(
    None, "Threads for each process.  [default: its share of the usable cores]", number(int, 1), "N"
)
MEMORY = Option(
    None,
    "Memory to plan for in each process, such as 8G.  [default: on a CPU, blocks take up to 4G]",
    parse_bytes,
    "SIZE",
)
BLOCK = Option(None, "Voxels in each block.  [default: planned from --memory]", parse_triple, "Z,Y,X")
REGION = Option(None, "Only this part, in voxels of the first input.", text, "z0:z1,y0:y1,x0:x1")
REGION_OF = Option(None, "Only the part that another volume covers.", text, "VOLUME")
MASK = Option(None, "Work only where this is not 0. It may be coarser.", text, "VOLUME")

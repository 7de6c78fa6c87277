"""The section `target` of a spec: a target of any type, and exceptions for single outputs."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Union

from pydantic import BeforeValidator, Field, TypeAdapter, create_model

from volnet.fields import plain_word
from volnet.targets import TARGET_TYPES, Target


def _typed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {**value, "type": plain_word(value.get("type", "affinities"))}
    return value


def _any_of(kinds: Iterable[type[Target]]) -> Any:
    return Annotated[Union[*kinds], Field(discriminator="type"), BeforeValidator(_typed)]


class Targets(Target):
    """What the outputs learn: each as it says under `outputs`, or else as this section says."""

    if TYPE_CHECKING:
        outputs: dict[str, Target]
    else:
        outputs: dict[str, _any_of(TARGET_TYPES.values())] = Field(default_factory=dict)

    def of(self, output: str) -> Target:
        return self.outputs.get(output, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made below, where pickle cannot find it."""
        return parse_targets, (self.model_dump(),)


AnyTargets: Any = _any_of(
    create_model(f"{kind.__name__}s", __base__=(kind, Targets), __doc__=Targets.__doc__)
    for kind in TARGET_TYPES.values()
)


def parse_targets(values: Mapping[str, Any]) -> Targets:
    return TypeAdapter(AnyTargets).validate_python(values)


DEFAULT_TARGETS = parse_targets({})

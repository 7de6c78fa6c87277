"""The section `target` of a spec: a target of any type, and exceptions for single outputs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from pydantic import Field, TypeAdapter, create_model

from volnet.fields import by_type
from volnet.targets import TARGET_TYPES, Target


class Targets(Target):
    """What the outputs learn: each as it says under `outputs`, or else as this section says."""

    if TYPE_CHECKING:
        outputs: dict[str, Target]
    else:
        outputs: dict[str, by_type(TARGET_TYPES.values(), "affinities")] = Field(default_factory=dict)

    def of(self, output: str) -> Target:
        return self.outputs.get(output, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made below, where pickle cannot find it."""
        return parse_targets, (self.model_dump(),)


_SECTIONS = [
    create_model(f"{kind.__name__}s", __base__=(kind, Targets), __doc__=Targets.__doc__)
    for kind in TARGET_TYPES.values()
]
AnyTargets: Any = by_type(_SECTIONS, "affinities")


def parse_targets(values: Mapping[str, Any]) -> Targets:
    return TypeAdapter(AnyTargets).validate_python(values)


# As `parse_targets({})`, for which every command would build one more validator.
DEFAULT_TARGETS = cast(Targets, _SECTIONS[list(TARGET_TYPES).index("affinities")].model_construct())

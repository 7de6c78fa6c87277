"""What volnet needs of a package's `rdf.yaml`, in version 0.5 of that format or translated from 0.4.

bioimageio.spec is not used to read it: that follows addresses in the file, and refuses a whole package for
a field such as an author's email.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

_TYPES_04 = {"b": "batch", "c": "channel", "t": "time", "i": "index"}


class _Source(BaseModel):
    source: str
    sha256: str | None = None


File = Annotated[
    _Source, BeforeValidator(lambda given: {"source": given} if isinstance(given, str) else given)
]


class Step(BaseModel):
    """Of preprocessing or postprocessing."""

    id: str
    kwargs: dict[str, Any] = {}


class Size(BaseModel):
    """`min` plus any number of steps. An output's size has neither, and follows from the net."""

    min: PositiveInt = 1
    step: int = Field(default=0, ge=0)


class Axis(BaseModel):
    type: Literal["batch", "channel", "space", "time", "index"]
    id: str = "x"
    size: Size | int | None = None
    halo: int = Field(default=0, ge=0)
    scale: PositiveFloat = 1
    unit: str | None = None

    @property
    def letter(self) -> str:
        """One of "nczyx", if the axis is one that volnet has."""
        return {"batch": "n", "channel": "c", "space": self.id.lower()}.get(self.type, self.type)


class Tensor(BaseModel):
    axes: list[Axis]
    test_tensor: File | None = None
    data: dict[str, Any] | list[dict[str, Any]] = {}
    preprocessing: list[Step] = []
    postprocessing: list[Step] = []

    @property
    def letters(self) -> str:
        return "".join(axis.letter for axis in self.axes)

    @property
    def space(self) -> list[Axis]:
        """Its z, y and x. A 2D tensor has one section."""
        found = {axis.letter: axis for axis in self.axes}
        return [found.get(letter, Axis(type="space", id=letter, size=1)) for letter in "zyx"]


class Tolerance(BaseModel):
    """The format's own defaults."""

    relative_tolerance: float = Field(default=1e-3, ge=0, le=1e-2)
    absolute_tolerance: float = Field(default=1e-3, ge=0)
    mismatched_elements_per_million: int = Field(default=100, ge=0, le=5000)
    weights_formats: list[str] = []


class _Zoo(BaseModel):
    reproducibility_tolerance: list[Tolerance] = []


class _Config(BaseModel):
    bioimageio: _Zoo = _Zoo()


class Description(BaseModel):
    type: Literal["model"]
    inputs: list[Tensor] = Field(min_length=1)
    outputs: list[Tensor] = Field(min_length=1)
    weights: dict[str, File | None]
    config: _Config = _Config()

    @property
    def tolerance(self) -> Tolerance:
        stated = self.config.bioimageio.reproducibility_tolerance
        return next((each for each in stated if "onnx" in (each.weights_formats or ["onnx"])), Tolerance())

    @model_validator(mode="before")
    @classmethod
    def _from_version_04(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not str(given.get("format_version")).startswith(("0.3", "0.4")):
            return given
        tensors = {
            role: [_tensor_04(*pair) for pair in zip(given[role], given[f"test_{role}"], strict=True)]
            for role in ("inputs", "outputs")
        }
        return {"type": "model"} | given | tensors


def _tensor_04(old: dict[str, Any], test: str) -> dict[str, Any]:
    shape, axes = old["shape"], []
    for at, letter in enumerate(old["axes"]):
        size = (
            {key: shape[key][at] for key in {"min", "step"} & set(shape)} if isinstance(shape, dict) else None
        )
        halo = old["halo"][at] if old.get("halo") else 0
        axes.append({"type": _TYPES_04.get(letter, "space"), "id": letter, "size": size, "halo": halo})
    steps = {key: list(map(_step_04, old.get(key) or ())) for key in ("preprocessing", "postprocessing")}
    return {"axes": axes, "test_tensor": test, "data": {"type": old.get("data_type")}, **steps}


def _step_04(old: dict[str, Any]) -> dict[str, Any]:
    name, kwargs = old["name"], dict(old.get("kwargs") or {})
    axes = [_TYPES_04.get(letter, letter) for letter in kwargs.pop("axes", None) or "czyx"]
    mode = kwargs.pop("mode", "fixed" if name == "zero_mean_unit_variance" else None)
    if mode == "fixed":
        name = f"fixed_{name}"
    return {"id": name, "kwargs": kwargs | {"axes": axes + ["batch"] * (mode == "per_dataset")}}

"""`volnet import-onnx`: make a model from another program's net."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from volnet.affinities.layouts import EDGE_LAYOUTS, OFFSETS, Offsets
from volnet.errors import InputError, did_you_mean, import_extra
from volnet.geometry import Spacing, Triple, parse_triple, parse_voxel_size, split_numbers
from volnet.options import OVERWRITE, Options, Parser, number, option, takes, text
from volnet.volumes import Name
from volnet.volumes.options import parse_dtype

if TYPE_CHECKING:
    from volnet.network.onnx_import.model import Facts
    from volnet.network.onnx_import.reading import OnnxNet
    from volnet.spec.normalization import Normalization

ROLES = ("affinities", "boundary", "interior", "foreground", "background", "other")


def _numbers(given: Any) -> tuple[float, ...]:
    return tuple(map(number(float, -1e18, 1e18), split_numbers(given)))


def _interval(given: Any) -> tuple[float, ...]:
    if len(ends := _numbers(given)) != 2 or ends[0] >= ends[1]:
        raise InputError(f'"{given}" will not do. Give two numbers, the lower first.')
    return ends


def _size(least: int) -> Parser:
    """A 2D net's is y,x."""

    def parse(given: Any) -> Triple:
        parts = split_numbers(given)
        return parse_triple([least, *parts] if len(parts) == 2 else parts, minimum=least)

    return parse


def _axes(given: Any) -> str:
    axes = str(given).lower().replace("b", "n")
    if not {"y", "x"} <= set(axes) <= set("nczyx") or len(set(axes)) < len(axes):
        raise InputError(
            f'"{given}" will not do. Give a letter of n, c, z, y and x for each axis, as in nzyxc.'
        )
    return axes


def _words(given: Any) -> tuple[str, ...]:
    words = tuple(re.findall(r"[^,\s]+", given.lower()) if isinstance(given, str) else given)
    for word in () if words == ("classes",) else words:
        if word not in ROLES:
            raise InputError(f'"{word}" is not what a channel can hold. {did_you_mean(word, ROLES)}')
    if set(words) == {"other"} or words.count("affinities") > 1:
        raise InputError("Name a channel that is not other, and the affinities only once.")
    return words


@dataclass(frozen=True)
class ImportOnnxOptions(Options):
    normalize: str | None = option(
        None,
        "How images were scaled in training. volume, section: to mean 0 and deviation 1. percentile: two of "
        "them to 0..1. range: the extremes to -1..1. fixed: only by --subtract and --divide.",
        choices=("volume", "section", "percentile", "range", "fixed", "none"),
    )
    percentiles: tuple[float, ...] | None = option(
        None, "For --normalize percentile. 0,100 are the extremes.", _interval, "LOW,HIGH"
    )
    subtract: tuple[float, ...] | None = option(
        None, "Then subtract this, or one for each channel.", _numbers, "NUMBER[,...]"
    )
    divide: tuple[float, ...] | None = option(
        None, "Then divide by this, such as 255.", _numbers, "NUMBER[,...]"
    )
    clip: tuple[float, ...] | None = option(None, "Then hold the values within these.", _interval, "LOW,HIGH")
    trained_dtype: Any = option(
        None, "The type of the training images, so that a fixed scaling refuses another.", parse_dtype, "TYPE"
    )
    target: tuple[str, ...] = option(
        (),
        f"What the output holds: classes, or a word for each channel from {', '.join(ROLES)}. "
        "affinities stands for all of its channels.",
        _words,
        "WORD[,...]",
    )
    layout: str | None = option(
        None,
        "Of affinities. volnet and waterz: edges along z, y, x. znn: along x, y, z. elf: 1 means boundary.",
        choices=EDGE_LAYOUTS,
    )
    offsets: Offsets | None = OFFSETS.field()
    activation: str | None = option(
        None,
        "What turns the output into probabilities, if the net ends without it.",
        choices=("sigmoid", "softmax", "none"),
    )
    node: str | None = option(None, "The one output to keep, where the net has several.", str, "NAME")
    patch: Triple | None = option(
        None, "The size of the input in training.  [default: the file's]", _size(1), "Z,Y,X"
    )
    halo: Triple | None = option(
        None,
        "Output voxels to drop at each side of a patch, for a net that sees all of it.  [default: up to 1/8]",
        _size(0),
        "Z,Y,X",
    )
    voxel_size: Spacing | None = option(
        None,
        "Of the training images in nm, so that others are resampled or refused.",
        parse_voxel_size,
        "Z,Y,X",
    )
    axes: str | None = option(None, "Of the net's input.  [default: nczyx, or ncyx]", _axes, "ORDER")
    max_difference: float | None = option(
        None, "How far the net may differ from ONNX Runtime.  [default: 1e-4]", number(float, 1e-9, 1e-2), "X"
    )
    overwrite: bool = OVERWRITE.field()

    def check(self) -> None:
        if ("affinities" in self.target) != bool(self.layout) or (self.offsets and not self.layout):
            raise InputError(
                "--target affinities and --layout go together, as do any --offsets. Give --layout volnet if "
                "1 means one object, or --layout elf if it means a boundary."
            )
        if self.layout == "znn" and self.offsets:
            raise InputError("--layout znn and --offsets both give the order of the channels. Leave one out.")
        if (self.normalize == "percentile") != bool(self.percentiles):
            raise InputError("--normalize percentile and --percentiles go together. Give both.")
        if (self.normalize in (None, "none") and (self.subtract or self.divide or self.clip)) or (
            self.normalize == "fixed" and not (self.subtract or self.divide or self.clip)
        ):
            raise InputError("--normalize fixed goes with --subtract, --divide or --clip. Give both.")

    def facts(self, net: "OnnxNet") -> "Facts":
        from volnet.network.onnx_import.meaning import Meaning
        from volnet.network.onnx_import.model import Facts

        meaning = Meaning(self.activation, self.target, self.layout, self.offsets)
        if meaning != Meaning() and not self.node and len(net.outputs) > 1:
            raise InputError(
                f"{net.name} has the outputs {', '.join(net.outputs)}. Give --node to name the one to keep. "
                "With deep supervision, it is usually the first."
            )
        outputs = {self.node or net.outputs[0]: meaning} if self.node or meaning != Meaning() else {}
        flat = all("z" not in self.axes if self.axes else len(shape) == 4 for shape in net.inputs.values())
        scaling = self._normalization(flat)
        return Facts(self.axes, scaling, outputs, self.patch, self.halo, self.voxel_size, self.max_difference)

    def _normalization(self, flat: bool) -> "Normalization | None":
        """A 2D net's pictures each had their own percentiles."""
        from pydantic import ValidationError

        from volnet.spec.normalization import Normalization

        if not self.normalize:
            return None
        flags = {"percentiles": "percentiles", "mean": "subtract", "std": "divide", "clip": "clip"}
        keys = {key: value for key, flag in flags.items() if (value := getattr(self, flag))}
        keys |= {
            "per_section": flat and bool(self.percentiles),
            "dtype": self.trained_dtype and str(self.trained_dtype),
        }
        try:
            return Normalization.model_validate({"method": self.normalize, **keys})
        except ValidationError as error:
            first = error.errors()[0]
            flag = flags.get(str(first["loc"][0]) if first["loc"] else "", "normalize")
            raise InputError(f"--{flag}: {first['msg'].removeprefix('Value error, ')}.") from None


def require_onnx() -> None:
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "export", "Importing a net")


@takes(ImportOnnxOptions)
def import_onnx(net: Name, out: Name, *, options: ImportOnnxOptions) -> None:
    """Write the model `out` from a convolutional net, if it agrees with ONNX Runtime.

    `net` is an ONNX file, or a bioimage.io package that holds one.
    """
    require_onnx()
    from volnet.network.onnx_import.model import imported_model, write_imported
    from volnet.network.onnx_import.reading import read_onnx
    from volnet.zoo.reading import Package, is_package

    if is_package(path := Path(text(net))):
        package = Package(path)
        model = package.model(options.facts(package.net))
    else:
        model = imported_model(read := read_onnx(path), options.facts(read))
    write_imported(model, Path(text(out)), [path], overwrite=options.overwrite)

"""From a spec's name or file to its checked graph and sections."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from os.path import expanduser
from pathlib import Path
from typing import Any

from volnet import specs
from volnet.errors import InputError, did_you_mean
from volnet.fields import Place
from volnet.files.records import check_version
from volnet.spec.costs import check_fits_in_memory
from volnet.spec.document import MOST_DEPTH, Keys, Reader
from volnet.spec.graph import Graph
from volnet.spec.schema import VERSION, SpecFile, validate
from volnet.spec.targets import DEFAULT_TARGETS, Targets
from volnet.spec.text import read_text
from volnet.spec.training import Data, Train
from volnet.volumes import relative_name

SHIPPED = Path(specs.__file__).parent


@dataclass(frozen=True)
class Spec:
    """A checked spec. Its paths are absolute."""

    name: str
    graph: Graph
    data: Data = field(default_factory=Data)
    target: Targets = DEFAULT_TARGETS
    train: Train = field(default_factory=Train)
    source: Keys = field(default_factory=lambda: Keys("the spec"), repr=False, compare=False)

    def where(self, *place: str | int) -> str:
        """The `file:line` of a key, to start a message with: `spec.where("train", "patch")`."""
        return self.source.locate(place)


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def find_spec(name: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """The file that a name stands for: a path from `folder`, or else a shipped spec."""
    path, shipped = folder / expanduser(name), shipped_specs()  # noqa: PTH111 - pathlib's may raise
    with contextlib.suppress(OSError):  # a name that no file can have
        if path.exists() and not path.is_dir():
            return path
    if str(name).lower() in shipped:
        return shipped[str(name).lower()]
    nearby = [str(Path(name).parent / each.name) for each in path.parent.glob("*.y*ml")]
    hint = did_you_mean(str(name), [*shipped, *nearby])
    raise InputError(f'"{name}" is neither a file nor a shipped spec. {hint}')


def load_spec(name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Spec:
    """Read a spec. Each override is `key.key=value`, with the value in YAML."""
    path = find_spec(name)
    return parse_spec(read_text(path), path, overrides)


def parse_spec(text: str, path: Path = Path("spec.yaml"), overrides: Iterable[str] = ()) -> Spec:
    """Check a spec's text. `path` names it in messages, and the paths in it start from there."""
    reader = Reader()
    root = _include_network(reader, _read_root(reader, text, path), path.parent)
    for override in overrides:
        root = _include_network(reader, _apply_override(reader, root, override), Path())
    return build_spec(root, path, reader.typed)


def build_spec(root: Keys, path: Path, typed: Collection[str] = ()) -> Spec:
    """Check a spec's values. Paths start from the file's folder.

    Those that the user `typed` start from the current one, as do a shipped spec's: no data lie in an install.
    """

    def folder_of(name: str) -> Path:
        return Path.cwd() if name in typed or path.parent == SHIPPED else path.parent.absolute()

    with _located(root):
        parsed = validate(root)
    with _located(root, "network"):
        net = parsed.network.expanded()
        graph = Graph(
            net.nodes, net.edges, lambda output: parsed.target.of(output).channels, net.patch, net.halo
        )
        check_fits_in_memory(graph)
    with _located(root, "network", "patch"):
        if net.patch:
            graph.patches.check(net.patch)
    _check_names(root, parsed, graph)
    with _located(root, "train", "patch"):
        if parsed.train.patch:
            graph.patches.check(parsed.train.patch)
    data, train = parsed.data.renamed(lambda name: relative_name(name, folder_of(name))), parsed.train
    if start := train.start_from:
        train = train.model_copy(update={"start_from": str(folder_of(start) / expanduser(start))})  # noqa: PTH111
    return Spec(parsed.name or path.stem, graph, data, parsed.target, train, root)


@contextlib.contextmanager
def _located(root: Keys, *section: str | int) -> Iterator[None]:
    """Start a refusal with the file and line of a section, or of a `SpecError`'s place within it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{root.locate((*section, *getattr(error, 'place', ())))}: {error}") from None


def _read_root(reader: Reader, text: str, path: Path) -> Keys:
    name = path.name if path.parent == SHIPPED else str(path)
    if path.suffix.lower() == ".znn":
        raise InputError(
            f"{name} is a ZNN net. Turn it into a spec with: volnet import-znn {name} --out MODEL"
        )
    root = reader.read(text, name)
    if not isinstance(root, Keys):
        raise InputError(
            f'{name}:1: This is not a spec. A spec is YAML with the keys "volnet" and "network".'
        )
    if isinstance(version := root.get("volnet"), int | float):
        check_version(f"{root.places['volnet']}: The spec", version, VERSION)
    return root


def _include_network(reader: Reader, root: Keys, folder: Path) -> Keys:
    """Replace `network: FILE` by the net in that file, which is a whole spec or only its `network`."""
    seen = []
    while isinstance(name := root.get("network"), str):
        with _located(root, "network"):
            if (path := find_spec(name, folder)).resolve() in seen:
                raise InputError(f'"{name}" includes itself. Name the file that holds the nodes and edges.')
        seen.append(path.resolve())
        other = _read_root(reader, read_text(path), path)
        root, folder = root.copy(), path.parent
        if "network" not in other:
            other.pop("volnet", None)
        root.put("network", other.get("network", other), other.places.get("network", other.where))
    return root


def _apply_override(reader: Reader, root: Keys, override: str) -> Keys:
    """A copy of `root` with the change of one `--set key.key=value`."""
    where = f"--set {override}"
    key, equals, text = override.partition("=")
    steps = key.strip().replace("[", ".").replace("]", "").split(".")
    if not equals or not all(steps) or len(steps) > MOST_DEPTH:
        raise InputError(f"{where}: Write key=value, as in --set train.steps=500.")
    return _changed(root, steps, reader.read(text, where, lines=False), where)


def _changed(old: Any, steps: list[str], value: Any, where: str) -> Any:
    """Containers are copied on the way down, since an alias may share them with other places."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(old, list):
        if step not in map(str, range(len(old) + 1)):
            raise InputError(
                f'{where}: "{step}" is not a place in a list. Give a number from 0 to {len(old)}.'
            )
        index = int(step)
        return [*old[:index], _changed([*old, None][index], rest, value, where), *old[index + 1 :]]
    if old is None and step == "0":
        return _changed([], steps, value, where)
    if old is not None and not isinstance(old, Keys):
        raise InputError(
            f'{where}: The spec has the short form "{old}" there, which has no key "{step}". '
            "Set the whole value, as in key={a: 1, b: 2}."
        )
    new = Keys(where) if old is None else old.copy()
    changed = _changed(new.get(step), rest, value, where)
    new.put(step, changed, new.places.get(step, where) if rest else where)
    return new


def _check_names(root: Keys, parsed: SpecFile, graph: Graph) -> None:
    """Refuse the nodes and edges that other sections name, unless the net has them."""
    for node in graph.inputs:
        scaling, channels = parsed.data.normalization(node), graph.nodes[node].channels
        if (count := max(len(scaling.mean), len(scaling.std))) not in (1, channels):
            raise InputError(
                f'{root.locate(("data",))}: The scaling has {count} means or deviations, and input "{node}" '
                f"has {channels} channel{'s' * (channels > 1)}. Give one, or one for each channel."
            )
    named: list[tuple[Place, Any, str]] = [
        (("target", "outputs"), parsed.target.outputs, "output"),
        (("data", "normalize_inputs"), parsed.data.normalize_inputs, "input"),
        (("train", "optimizer", "layers"), parsed.train.optimizer.layers, "edge or node"),
    ]
    for group in ("train", "validation"):
        for index, source in enumerate(getattr(parsed.data, group)):
            named.append((("data", group, index, "raw"), source.raw, "input"))
            named.append((("data", group, index, "labels"), source.labels, "output"))
    for place, names, role in named:
        with _located(root, *place):
            graph.check_names(names if isinstance(names, dict) else {}, role)

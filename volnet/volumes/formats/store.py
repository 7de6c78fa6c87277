"""What Zarr, N5 and precomputed share: keys on disk or at an address, reached through tensorstore."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from volnet.errors import InputError, VolnetError, import_extra
from volnet.files.recipe import fingerprint
from volnet.machine import usable_cores
from volnet.volumes import formats
from volnet.volumes.names import VolumeName
from volnet.volumes.source import ambiguous, file_stamps


def tensorstore() -> ModuleType:
    return import_extra("tensorstore", "formats", "A Zarr, N5 or precomputed volume")


@functools.cache
def context() -> Any:
    # tensorstore's own 32 retries would keep a mistyped address waiting for a quarter of an hour.
    retries = {f"{kind}_request_retries": {"max_retries": 4} for kind in ("http", "s3", "gcs")}
    return tensorstore().Context({"data_copy_concurrency": {"limit": usable_cores()}, **retries})


def wait(future: Any, doing: str) -> Any:
    """The result of tensorstore's work, which reports a full disk or a lost server as a ValueError."""
    try:
        return future.result()
    except ValueError as error:
        cause = str(error).split(" [")[0][:400]
        raise VolnetError(f"Could not {doing}: {cause}. Mend that and repeat the command.") from error


def is_denied(error: BaseException | None) -> bool:
    return str(error).startswith("PERMISSION_DENIED")


@dataclass(frozen=True)
class Node:
    """An array or a group, as its metadata `files` describe it. `scales` are folders of its own chunks."""

    files: Sequence[str]
    attrs: dict[str, Any]
    is_array: bool
    metadata: dict[str, Any] = field(default_factory=dict)
    scales: Sequence[str] = ()

    @property
    def multiscale(self) -> dict[str, Any] | None:
        found = self.attrs.get("ome", self.attrs).get("multiscales")
        return found[0] if found and not self.is_array else None

    @property
    def levels(self) -> Sequence[str]:
        """The folders below it that hold its chunks."""
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # no image that can be understood
            return self.scales or [level["path"] for level in (self.multiscale or {})["datasets"]]
        return ()


@dataclass(frozen=True)
class Store:
    """A folder, or an address that stands for one."""

    location: str
    remote: bool = False

    @classmethod
    def named(cls, name: VolumeName) -> "Store":
        return cls(name.location if name.remote else os.path.realpath(name.path), name.remote)

    def __truediv__(self, key: str) -> "Store":
        return Store(f"{self.location}/{key.strip('/')}".rstrip("/"), self.remote)

    def relative_to(self, above: "Store") -> str:
        return self.location.removeprefix(above.location).replace(os.sep, "/").strip("/")

    def ancestors(self, count: int) -> Iterator[tuple["Store", str]]:
        """The nearest folders above this one, each with the path from it down to here."""
        parts = self.location.replace(os.sep, "/").split("/")
        for depth in range(1, min(count + 1, len(parts) - (2 if self.remote else 1))):
            yield Store("/".join(parts[:-depth]), self.remote), "/".join(parts[-depth:])

    @property
    def spec(self) -> dict[str, Any]:
        if not self.remote:
            return {"driver": "file", "path": self.location + "/"}
        scheme, _, rest = self.location.partition("://")
        host, _, path = f"{rest}/".partition("/")
        if scheme in ("http", "https"):
            return {"driver": "http", "base_url": f"{scheme}://{host}", "path": f"/{unquote(path)}"}
        spec = {"driver": "gcs" if scheme == "gs" else "s3", "bucket": host, "path": path}
        if scheme == "s3":
            settings = {"endpoint": "AWS_ENDPOINT_URL", "aws_region": "AWS_REGION"}
            spec |= {key: value for key, name in settings.items() if (value := os.environ.get(name))}
        return spec

    def keys(self) -> Any:
        return tensorstore().KvStore.open(self.spec, context=context()).result()

    def has(self, keys: Sequence[str]) -> list[bool]:
        if not self.remote or not keys:
            return [os.path.isfile(f"{self.location}/{key}") for key in keys]  # noqa: PTH113 (Path is slow)
        files = self.keys()
        asked = [files.read(key, byte_range=slice(0, 0)) for key in keys]
        return [not is_denied(each.exception()) and each.result().state == "value" for each in asked]

    def denies_absent_keys(self) -> bool:
        """S3 answers 403 and not 404 where a bucket may not be listed."""
        return self.remote and is_denied(self.keys().read("no-such-key").exception())

    def json(self, key: str) -> dict[str, Any] | None:
        """The object in a metadata file, or None where there is no such file."""
        if self.remote:
            try:
                found = self.keys().read(key).result()
            except ValueError as error:
                if is_denied(error) and self.denies_absent_keys():
                    return None
                cause = str(error).split(" [")[0][:300]
                raise InputError(
                    f"{self.location} does not answer ({cause}). Check the address and your access."
                ) from error
            text = found.value if found.state == "value" else None
        else:
            text = path.read_bytes() if (path := Path(self.location, key)).is_file() else None
        try:
            return None if text is None else dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.location}/{key} is not valid JSON ({error}). Copy it again.") from error

    def open(self, driver: str, **spec: Any) -> Any:
        try:
            opening = tensorstore().open({"driver": driver, "kvstore": self.spec, **spec}, context=context())
            return wait(opening, f"write {self.location}") if spec.get("create") else opening.result()
        except ValueError as error:
            if codec := re.search('"[^"]+"(?= is not registered)|filters(?= are not supported)', str(error)):
                raise InputError(
                    f"{self.location} is encoded with {codec[0]}, which volnet cannot decode. "
                    "Save it again with only blosc, zstd or gzip."
                ) from error
            raise

    def stamp(self, array: Any) -> Any:
        if not self.remote:
            found = sorted((folder, sorted(files)) for folder, _, files in os.walk(self.location))
            return fingerprint([file_stamps(Path(folder, file) for file in files) for folder, files in found])
        # A server may not list its keys, so a remote array is known by its address and by a sample of it.
        middle = tuple(slice(size // 2, min(size // 2 + 16, size)) for size in array.shape)
        return [self.location, fingerprint(array[middle].read().result())]


def node_at(store: Store) -> Node:
    """A folder as any kind of store describes it. It has no files where none does."""
    nodes = (format.node_at(store) for format in formats.known().values() if format.node_at)
    return next(filter(None, nodes), Node((), {}, is_array=False))


def format_at(name: VolumeName) -> formats.Format:
    store = Store.named(name)
    format = formats.first(lambda each: any(store.json(file) is not None for file in each.store_files))
    if format := format or formats.first(lambda each: each.is_store and each.detect(name)):
        return format
    raise InputError(
        f"{name} is no Zarr, N5 or precomputed store. Check the address and your access. "
        "Other formats must be downloaded first."
    )


def find_volume(name: VolumeName, is_volume: Callable[[Store], object]) -> Store:
    """The volume that is named, or the only one under a group. If there are several, they are listed."""
    if is_volume(store := Store.named(name)):
        return store
    found = []
    if store.remote:  # bioformats2raw numbers its images
        found = list(itertools.takewhile(lambda key: is_volume(store / key), map(str, range(30))))
        if not found:
            raise InputError(
                f"{name} is not an array, or does not exist. Check your access, and give the address of an "
                "array in the store."
            )
    seen = set()
    for folder, children, _ in () if store.remote else os.walk(store.location, followlinks=True):
        children.sort(key=lambda child: Path(folder, child).is_symlink())
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
        elif is_volume(Store(folder)):
            found.append(Path(folder).relative_to(store.location).as_posix())
            children.clear()
        seen.add(real)
    if len(found) > 1 and name.besides and name.besides.lstrip("/") in found:
        found.remove(name.besides.lstrip("/"))
    if len(found) == 1:
        return store / found[0]
    if not found:
        raise InputError(f"{name} holds no array. Check that it was copied whole, hidden files too.")
    raise ambiguous(name, "arrays", {f"{name.location.rstrip('/')}/{path}": "" for path in sorted(found)})

"""A model that serves many jobs, and is read, hashed, built and planned for only once."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from volnet.files.paths import real_path
from volnet.inference.unpadded import unpadded
from volnet.network.model import Model, read_model
from volnet.network.output import model_files
from volnet.network.runtime import Runtime
from volnet.volumes import Name, parse_name
from volnet.volumes.partial import place_of

if TYPE_CHECKING:
    from volnet.network.module import Network

T = TypeVar("T")


class LoadedModel(contextlib.ExitStack):
    """It reaches a worker as its path, and is read again there. It serves one `Runtime` in a process.

    Closing it gives PyTorch its threads back, or all that follows would run on one worker's share.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path, self.name = path, f"The model {path}"
        self._known: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedModel, (self.path,)

    @functools.cached_property
    def model(self) -> Model:
        return read_model(self.path, lazy=True)

    @functools.cached_property
    def digest(self) -> str:
        return self.model.digest()

    @functools.cached_property
    def _folders(self) -> dict[Path, Path]:
        return {path: real_path(path).parent for path in model_files(Path(self.path))}

    def files_near(self, outputs: Iterable[Name]) -> list[Path]:
        """Those of its files that lie beside or within an output. Checking all would slow a batch."""
        places = [Path(place_of(parse_name(name))) for name in outputs]
        return [
            path
            for path, folder in self._folders.items()
            if any(folder == place.parent or folder.is_relative_to(place) for place in places)
        ]

    def network(self, runtime: Runtime) -> "Network":
        """The net, without the padding that would make its result depend on the block."""

        def build() -> "Network":
            import torch

            self.callback(torch.set_num_threads, torch.get_num_threads())
            spec = self.model.spec
            return replace(self.model, spec=replace(spec, graph=unpadded(spec.graph))).network(runtime)

        return self.once(runtime, build)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """What `compute` gave when it was first asked with a key of this `repr`."""
        if (text := repr(key)) not in self._known:
            self._known[text] = compute()
        return self._known[text]

"""Serve a scene to Neuroglancer."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.report.attachments import Attachment
from volnet.report.files import drawable
from volnet.report.layers import Layer, Scene
from volnet.report.server import listening
from volnet.volumes import Volume

# Neuroglancer makes the meshes of all objects at once, from the whole volume in memory.
_MOST_MESHED_VOXELS = 1 << 26
# The first view shows at most so many voxels, in about so many pixels, lest it read a vast volume whole.
_MOST_SIDE, _PANEL_PIXELS = 1024, 480
_FIRST_SHOWN = 12  # objects in 3D
_IMAGE_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")
_COLOURS = """#uicontrol invlerp red(range=[{0}, {1}], channel=[0])
#uicontrol invlerp green(range=[{0}, {1}], channel=[1])
#uicontrol invlerp blue(range=[{0}, {1}], channel=[{2}])
void main() {{ emitRGB(vec3(red(), green(), blue())); }}
"""
_GREY = """#uicontrol invlerp value(range=[{0}, {1}])
void main() {{ emitGrayscale(value()); }}
"""

log = logging.getLogger(__name__)


class LazyArray:
    """A volume as Neuroglancer indexes it, in a type that it knows. Only what is asked for is read."""

    def __init__(self, volume: Volume, *, ids: bool) -> None:
        self.volume, self.shape, own = volume, volume.info.array_shape, volume.info.dtype
        if ids:
            self.dtype = own if own.kind == "u" else np.dtype(np.uint64)
        else:
            self.dtype = own if own.name in _IMAGE_TYPES else np.dtype(np.float32)
        self._lock, self._warned = threading.Lock(), False  # few readers are safe in several threads

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        box = Box(triple(part.start for part in index[-3:]), triple(part.stop for part in index[-3:]))
        return self._read(box)[index[:-3]]

    def transpose(self) -> np.ndarray:
        """All of it, which is how Neuroglancer asks for what it makes meshes from."""
        return self._read(self.volume.info.box).transpose()

    def _read(self, box: Box) -> np.ndarray:
        with self._lock:
            try:
                return self.volume.read(box).astype(self.dtype, copy=False)
            except InputError as error:
                log.log(logging.DEBUG if self._warned else logging.WARNING, "%s", error)
                self._warned = True
                raise


@contextlib.contextmanager
def serving(
    scene: Scene, port: int, attachments: Sequence[Attachment] = (), *, any_user: bool = False
) -> Iterator[str]:
    """The viewer's address, whose random token each of the server's routes asks for. Port 0 is any.

    The attachments belong to the top layer, which has labels.
    """
    with listening(port, "Viewing without --png", any_user=any_user) as (neuroglancer, viewer):
        with viewer.txn() as state:
            _arrange(neuroglancer, state, scene)
            if attachments:
                _attach(neuroglancer, state.layers[-1].layer, scene, attachments, viewer.token)
        yield viewer.get_viewer_url()


def _space(neuroglancer: ModuleType, scene: Scene, scale: Any = 1, channels: str | None = None) -> Any:
    """Axes z, y, x as everywhere in volnet, for voxels of `scale` times the first volume's."""
    names, units = ["z", "y", "x"], ["nm" if scene.voxel_size else ""] * 3
    scales = np.multiply(scene.voxel_size or (1, 1, 1), scale).tolist()
    if channels:
        names, units, scales = [channels, *names], ["", *units], [1, *scales]
    return neuroglancer.CoordinateSpace(names=names, units=units, scales=scales)


def _arrange(neuroglancer: ModuleType, state: Any, scene: Scene) -> None:
    state.dimensions = _space(neuroglancer, scene)
    state.display_dimensions = ["x", "y", "z"]
    state.position = np.add(scene.origin, scene.centre) + 0.5
    size = np.array(scene.voxel_size or (1, 1, 1))
    side = min((size * scene.box.shape).max() / size.min(), _MOST_SIDE)
    state.cross_section_scale, state.projection_scale = side / _PANEL_PIXELS, 2 * side
    state.layout = "xy" if scene.box.shape[0] == 1 else "4panel"
    state.show_slices = False
    names: list[str] = []
    for depth, layer in enumerate(scene.layers):
        name = drawable(layer.volume.name)
        names.append(name)
        shown = _layer(neuroglancer, scene, layer, lowest=depth == 0)
        # Affinities would hide the image from labels that lie over both. A click on the tab shows them.
        under_labels = depth > 0 and scene.layers[-1].limits is None
        hidden = under_labels and layer.kind in ("affinities", "probabilities")
        unique = name if names.count(name) == 1 else f"{name} ({names.count(name)})"
        state.layers.append(name=unique, layer=shown, visible=not hidden)


def _layer(neuroglancer: ModuleType, scene: Scene, layer: Layer, *, lowest: bool) -> Any:
    info, ids = layer.volume.info, layer.limits is None
    space = _space(neuroglancer, scene, layer.scale, "c^" if info.channels else None)
    volume = neuroglancer.LocalVolume(
        LazyArray(layer.volume, ids=ids),
        space,
        volume_type="segmentation" if ids else "image",
        chunk_layout="flat" if layer.volume.format.decodes_sections else "isotropic",
    )
    # By a transform, since an offset need not be a whole number of the layer's own voxels.
    matrix = np.eye(space.rank, space.rank + 1)
    matrix[-3:, -1] = (scene.origin + layer.shift) / layer.scale
    source = neuroglancer.LayerDataSource(
        volume, transform=neuroglancer.CoordinateSpaceTransform(output_dimensions=space, matrix=matrix)
    )
    if layer.limits is None:
        if math.prod(info.shape) > _MOST_MESHED_VOXELS:
            _leave_unmeshed(source)
        return neuroglancer.SegmentationLayer(source=source, selected_alpha=1 if lowest else 0.35)
    low, high = layer.limits
    if info.dtype.kind != "f":
        low, high = math.floor(low), math.ceil(high)
    shader = (_COLOURS if info.channels else _GREY).format(low, high, (info.channels or 1) - 1)
    return neuroglancer.ImageLayer(source=source, shader=shader, opacity=1 if lowest else 0.6)


def _leave_unmeshed(source: Any) -> None:
    source.enable_default_subsources = False
    source.subsources = {"default": True, "bounds": True}


def _attach(
    neuroglancer: ModuleType, shown: Any, scene: Scene, attachments: Sequence[Attachment], token: str
) -> None:
    from volnet.report.routes import serve

    for number, each in enumerate(attachments):
        log.info("%s: %s.", each.path, each.kind)
        address = serve(neuroglancer.server.global_server, f"/objects/{token}/{number}", each)
        transform = None if each.kind == "table" else _shape_transform(neuroglancer, scene, each)
        shown.source.append(neuroglancer.LayerDataSource(address, transform=transform))
    kinds = {each.kind for each in attachments}
    if kinds & {"meshes", "skeletons"}:
        _leave_unmeshed(shown.source[0])
    if kinds >= {"meshes", "skeletons"}:
        shown.mesh_silhouette_rendering = 1  # so that skeletons show through
    if sizes := next((each.sizes for each in attachments if each.sizes), None):
        shown.segments = sorted(sizes, key=sizes.__getitem__)[-_FIRST_SHOWN:]
        shown.not_selected_alpha = shown.selected_alpha / 2


def _shape_transform(neuroglancer: ModuleType, scene: Scene, attachment: Attachment) -> Any:
    """Shapes lie on the labels, wherever those are placed. They are in nm, or else in the labels' voxels."""
    labels, space = scene.layers[-1], _space(neuroglancer, scene)
    info, scene_voxel = labels.volume.info, np.array(scene.voxel_size or (1, 1, 1))
    made_with = attachment.details.get("voxel_size", scene_voxel * labels.scale)
    voxel = np.ones(3) if made_with is None else np.array(info.voxel_size or made_with)  # in their unit
    corner = np.divide(info.offset or (0, 0, 0), info.voxel_size or 1) * labels.scale
    matrix = np.column_stack([np.eye(3)[::-1], scene.origin + labels.shift - corner])
    scales = (scene_voxel * labels.scale / voxel)[::-1].tolist()
    stored = neuroglancer.CoordinateSpace(
        names=["x", "y", "z"], units="nm" if scene.voxel_size else "", scales=scales
    )
    return neuroglancer.CoordinateSpaceTransform(
        input_dimensions=stored, output_dimensions=space, matrix=matrix
    )

"""The proofreading page: Neuroglancer, beside a panel with the question and the keys.

    static/page.js   keys and clicks; it holds the pair of fragments that its tab shows
    routes.py        the addresses, behind the viewer's token
    actions.py       what a key does to the project, and what is to be shown next
    voxels.py        the image and the segments' colours, plane by plane
    surfaces.py      the two sides in 3D

The browser gets a colour for each voxel that it shows, and never the segment of each fragment. So the size of
the project or of a segment adds nothing to what an answer sends.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

from volnet.proofreading.project import Project
from volnet.report.server import listening, until_stopped


@contextlib.contextmanager
def serving(project: Project, port: int = 0, *, any_user: bool = False) -> Iterator[str]:
    """The page's address."""
    with contextlib.ExitStack() as closer:
        neuroglancer, viewer = closer.enter_context(
            listening(port, "The page", any_user=any_user, shared=False)
        )
        from volnet.proofreading.page.actions import Actions
        from volnet.proofreading.page.routes import add_routes
        from volnet.proofreading.page.voxels import open_voxels

        actions = Actions(project, closer.enter_context(open_voxels(project)))
        closer.callback(actions.close)
        with viewer.config_state.txn() as config:
            config.show_layer_hover_values = False  # a colour's number would pass for a segment's id
        add_routes(neuroglancer.server.global_server.app, viewer.token, actions)
        yield viewer.get_viewer_url().partition("#")[0]


def serve(project: Project, *, port: int, any_user: bool, announce: Callable[[str], None]) -> NoReturn:
    with serving(project, port, any_user=any_user) as address:
        until_stopped(address, announce)

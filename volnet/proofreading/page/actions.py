"""What each key and click does to the project, and what its tab is to show next.

A request names the fragments that its tab shows. So an answer is always about what the user saw, whatever
another tab or program has done since.
"""

import itertools
import threading
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.proofreading.page.voxels import FIELD, Voxels
from volnet.proofreading.project import Project

ORANGE, BLUE, CHECKED = 1, 2, 3
"""The colours in `page.js`. Any other segment has a higher one."""
_KEPT_COLOURINGS = 16
_LISTED_CONTRADICTIONS, _RECENT_ANSWERS = 50, 20
_PICK_REACH = 3  # voxels between a surface in 3D and its segment
_CHANGED = "Another tab or program has changed the project."


class Pick(BaseModel):
    fragment: int
    point: Triple


class Shown(BaseModel):
    """Up to two picks, which a question made if `asked`, as they were at a `revision` of the project."""

    picks: list[Pick] = Field(default=[], max_length=2)
    asked: bool = False
    revision: int = 0
    colouring: int = 0


class Request(BaseModel):
    """For "pick": the `point`, and the `colour` of the surface, if that was in 3D."""

    action: Literal["poll", "next", "same", "different", "skip", "undo", "check", "pick"]
    shown: Shown = Shown()
    point: Triple = (0, 0, 0)
    colour: int = 0


@dataclass
class Colouring:
    """The colour of each fragment, and the points from which the two sides' surfaces start.

    Once its tab has `left` it, its surfaces are cut short: the browser would wait for them, and with them
    hold the connections that the next answer needs.
    """

    colours: np.ndarray
    points: list[Triple]
    left: bool = False


class Actions:
    """One request at a time uses the project. Any thread may read the `colourings`."""

    def __init__(self, project: Project, voxels: Voxels) -> None:
        self.project, self.voxels = project, voxels
        self.colourings: dict[int, Colouring] = {}
        self._mended: dict[
            tuple[int, int], bool
        ] = {}  # whether the answer to a question changed its segments
        self._lock, self._numbers, self.closed = threading.Lock(), itertools.count(1), False

    def close(self) -> None:
        """Wait for an answer that is being written, and take no more."""
        with self._lock:
            self.closed = True

    def still_shows(self, colouring: Colouring) -> bool:
        """It waits for any request that is under way, so work that keeps asking never slows an answer."""
        with self._lock:
            return not (self.closed or colouring.left)

    def read_ahead(self) -> None:
        """Have the sections of the questions in memory that may come next."""
        with self._lock:
            following = self.project.questions(3)[1:]
        for question in following:
            self.voxels.read_ahead(question.position)

    def layout(self) -> dict[str, Any]:
        info = self.voxels.fragments.info
        return {
            "name": self.project.folder.resolve().name,
            "shape": info.shape,
            "voxel_size": self.voxels.voxel_size,
            "scale_bar": bool(info.voxel_size),
            "field": min(
                FIELD, max(np.multiply(info.shape, self.voxels.voxel_size)) / min(self.voxels.voxel_size)
            ),
        }

    def take(self, request: Request) -> dict[str, Any]:
        """The tab's new state, or nothing if that stays. A change is on the disk by then."""
        with self._lock:
            if self.closed:
                raise InputError("volnet is stopping.")
            self.project.refresh()
            before = self.colourings.get(request.shown.colouring)
            if (state := self._take(request)) and before:
                before.left = True
            return state

    def _take(self, request: Request) -> dict[str, Any]:
        shown, action = request.shown, request.action
        stale = shown.revision != self.project.revision
        if action == "next":
            return self._next()
        if action == "pick":
            return self._pick(shown, request.point, request.colour)
        if action == "poll":
            return self._poll(shown, stale)
        if action in ("check", "undo") and stale:
            return self._show(shown.picks, f"{_CHANGED} Look again, and repeat the key.", shown.asked)
        if action == "undo":
            return self._undo(shown)
        if action == "check":
            return self._check(shown.picks)
        return self._answer(shown, action)

    def _poll(self, shown: Shown, stale: bool) -> dict[str, Any]:
        """It never brings another question, for which a key might already be on its way."""
        if stale:
            return self._show(shown.picks, f"{_CHANGED} Esc shows the best open question.", shown.asked)
        return {} if shown.colouring in self.colourings else self._show(shown.picks, "", shown.asked)

    def _next(self, result: str = "") -> dict[str, Any]:
        found = self.project.questions()
        picks = [Pick(fragment=end, point=each.position) for each in found for end in (each.a, each.b)]
        return self._show(picks, result, asked=True, fly=True)

    def _answer(self, shown: Shown, action: str) -> dict[str, Any]:
        if len(shown.picks) != 2:
            raise InputError("That needs two sides. Double-click two points, or press Esc for a question.")
        project, (a, b) = self.project, (each.fragment for each in shown.picks)
        project.members(a), project.members(b)  # these refuse what is no fragment
        first, second = project.segments[[a, b]].tolist()
        joined = first == second != 0
        if action == "skip":
            project.skip(a, b)
            result = "Skipped."
        else:
            project.answer(a, b, action == "same")
            now = project.segments[[a, b]]
            result = {
                ("same", True): f"Saved: segment {first} stays whole.",
                ("same", False): f"Saved: joined {first} and {second} as {now[0]}.",
                ("different", True): f"Saved: parted {first} into {now[0]} and {now[1]}.",
                ("different", False): f"Saved: {first} and {second} stay apart.",
            }[action, joined]
            if shown.asked:
                self._mended[a, b] = (action == "same") != joined
        if shown.asked:
            return self._next(result)
        return self._show(shown.picks[: 1 if action == "same" else 2], result)

    def _check(self, picks: list[Pick]) -> dict[str, Any]:
        if len(picks) != 1:
            raise InputError("Double-click one segment first, and then press C.")
        fragment = picks[0].fragment
        segment = self.project.segments[self.project.members(fragment)[0]]
        self.project.check(fragment, checked := segment not in self.project.checked())
        return self._show(picks, f"Saved: segment {segment} is {'' if checked else 'no longer '}checked.")

    def _undo(self, shown: Shown) -> dict[str, Any]:
        if not (undone := self.project.undo()):
            return self._show(shown.picks, "There is nothing to undo.", shown.asked)
        kind, a, b = undone
        self._mended.pop((a, b), None)
        if a == b:
            picks = [Pick(fragment=a, point=self.project.position(a))]
        else:
            picks = [Pick(fragment=each, point=self.project.position(a, b)) for each in (a, b)]
        before = [each.fragment for each in shown.picks]
        if stays := bool(before) and before == [a, b][: len(before)] and not shown.asked:
            picks[: len(before)] = shown.picks
        return self._show(picks, f"Took back “{kind}”.", shown.asked and a != b, fly=not stays)

    def _pick(self, shown: Shown, point: Triple, colour: int) -> dict[str, Any]:
        volume, colouring = self.voxels.fragments, self.colourings.get(shown.colouring)
        box = Box.of((1, 1, 1), point).grow(_PICK_REACH if colour else 0).intersect(volume.info.box)
        fragments = volume.read(box)
        found = np.argwhere(colouring.colours[fragments] == colour if colour and colouring else fragments)
        if not len(found):
            raise InputError("There is no segment at that point.")
        nearest = found[np.abs(found + box.start - point).sum(axis=1).argmin()]
        pick = Pick(fragment=int(fragments[*nearest]), point=triple(nearest + box.start))
        if len(shown.picks) != 1:
            return self._show([pick])
        if pick.fragment == shown.picks[0].fragment:
            raise InputError(
                "Both points lie in one fragment, which cannot be parted. Pick one further away."
            )
        return self._show([*shown.picks, pick])

    def _show(
        self, picks: list[Pick], result: str = "", asked: bool = False, *, fly: bool = False
    ) -> dict[str, Any]:
        project, ends = self.project, [each.fragment for each in picks]
        sides = project.sides(*ends) if len(ends) == 2 else list(map(project.members, ends))
        segments, checked = project.segments, project.checked()
        palette = (np.arange(segments.max() + 1) % (2**16 - CHECKED - 1) + CHECKED + 1).astype(np.uint16)
        palette[checked], palette[0] = CHECKED, 0
        colours = palette[segments]
        for colour, side in zip((ORANGE, BLUE), sides, strict=False):
            colours[side] = colour
        number = next(self._numbers)
        self.colourings[number] = Colouring(colours, [each.point for each in picks])
        self.colourings.pop(number - _KEPT_COLOURINGS, None)
        shown = Shown(picks=picks, asked=asked, revision=project.revision, colouring=number)
        return {
            "shown": shown.model_dump(),
            "fly": fly,
            "result": result,
            "sides": [
                {"segment": segment, "voxels": int(project.sizes[side].sum()), "checked": segment in checked}
                for segment, side in zip(segments[ends].tolist(), sides, strict=True)
            ],
            "progress": project.progress(),
            "mended": list(self._mended.values())[-_RECENT_ANSWERS:],
            "contradictions": project.contradictions[-_LISTED_CONTRADICTIONS:],
        }

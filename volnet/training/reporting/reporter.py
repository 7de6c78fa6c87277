"""Keep a run's `report.html` up to date, at next to no cost, and without ever ending the run."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from markupsafe import Markup

from volnet.geometry import Box
from volnet.inference.predict import predict
from volnet.kernels.graph.running import using_threads
from volnet.report.colours import matched, overlay, paint_codes, paint_output, shade
from volnet.report.files import check_drawing
from volnet.report.net import lay_out_net
from volnet.report.page import render, write_page
from volnet.report.sections import Panel, box_around, fullest_section
from volnet.segmentation.cuts import cuts_in_memory
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.spec.graph import Graph
from volnet.spec.load import Spec
from volnet.targets.codes import UNKNOWN
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import Grid, Stack
from volnet.training.learner import Learner
from volnet.training.objectives.objective import Objective
from volnet.training.record import LOG, Record
from volnet.training.reporting.history import History
from volnet.training.schedule import share_done

REPORT = "report.html"
# Before the run's end, pictures and charts each wait for so many times what the last ones took to draw.
_PATIENCE = 200
_UNVALIDATED_SHAPE = (8, 128, 128)
_SIDE, _DEPTH = 256, 24  # of a sample
_MOST_ASPECT = 1.5

log = logging.getLogger(__name__)


class Sample:
    """A slab of a prediction that is rich in labels, with its image and labels, on the output's grid.

    The section that is drawn is `index` along the axis `across`.
    """

    def __init__(
        self, graph: Graph, node: str, objective: Objective, stack: Stack, region: Box, output: np.ndarray
    ) -> None:
        grid, codes, size = stack.codes_on_grid(graph, node, region)
        self.objective, self.voxel_size = objective, size
        self.legend = objective.target.legend(objective.channels)

        # Held-out data is often a thin slab. Where voxels are about cubes, show its broad side.
        turnable = size and max(size) <= _MOST_ASPECT * min(size) and not objective.target.per_section
        self.across = across = int(np.argmin(np.minimum(codes.shape, _SIDE // 2))) if turnable else 0
        labelled = np.moveaxis(codes > 0 if (codes > 0).any() else codes <= 0, across, 0)
        index = fullest_section(labelled)
        middle = np.insert(np.median(np.argwhere(labelled[index]), axis=0).astype(int), across, index)
        slab = box_around(middle, np.insert([_SIDE, _SIDE], across, _DEPTH), Box.of(codes.shape))

        part = Grid(slab.shift(grid.box.start), grid.scale)
        self.image = part.pick(stack.read_image(graph.inputs[0], part.extent)[0])
        self.codes, self.output = codes[slab.slices].copy(), output[:, *slab.slices].copy()
        self.index = index - slab.start[across]
        self.place = f"{'zyx'[across]} = {int((grid.box.start[across] + index + 0.5) * grid.scale[across])}"

    def panels(self, threshold: float | None) -> list[Panel]:
        objective, image, codes = self.objective, shade(self._cut(self.image)), self._cut(self.codes)
        target, known, _ = objective.derive(self.codes)
        pictures = {
            "Image": image,
            "Target": paint_output(objective.target, self._cut(target), self._cut(known)),
            "Prediction": paint_output(objective.target, self._cut(self.output)),
        }
        objects = np.searchsorted(np.unique(codes[codes > 0]), codes, side="right")  # from 1, without gaps
        if objective.reading:
            edges, method = objective.affinities(self.output), Agglomerate(self.voxel_size)
            level = method.threshold if threshold is None else threshold
            with using_threads(torch.get_num_threads()):
                segments = next(cuts_in_memory(edges, method, [level])).labels()
            pictures["Segments"] = overlay(image, matched(self._cut(segments), objects))
            codes = np.where(codes > 0, objects, codes)
        pictures["True labels"] = paint_codes(image, codes)
        down, along = np.delete(self.voxel_size or (1, 1, 1), self.across)
        return [Panel(title, pixels, down / along) for title, pixels in pictures.items()]

    def _cut(self, array: np.ndarray) -> np.ndarray:
        return array.take(self.index, self.across - 3)


class Reporter:
    """The pictures show the kept weights. They come from validation's own prediction, where there is one."""

    def __init__(self, folder: Path, spec: Spec, learner: Learner, sampler: Sampler, record: Record) -> None:
        self.path, self.spec, self.learner, self.sampler = folder / REPORT, spec, learner, sampler
        self._history = History(folder / LOG)
        self._seen: dict[str, Sample] = {}
        self._waiting: dict[str, Sample] = {}
        self._sections = {"sample": Markup(), "curves": Markup()}
        self._next = dict.fromkeys(self._sections, 0.0)
        self._warned = False
        with self._harmless():  # a resumed run shows its earlier pictures until it has better ones
            earlier = self.path.read_text("utf-8", "replace") if record.step and self.path.is_file() else ""
            if found := re.search('<section id="sample">.*?</section>', earlier, re.DOTALL):
                self._sections["sample"] = Markup(found[0])

    def watch(self, stack: Stack, region: Box, predicted: Mapping[str, np.ndarray]) -> None:
        """Note a piece of a prediction, in case its weights are kept."""
        self._seen = {}
        with self._harmless():
            self._seen = {
                node: Sample(self.spec.graph, node, objective, stack, region, predicted[node])
                for node, objective in self.learner.objectives.items()
            }

    def update(self, record: Record) -> None:
        """Show the run as it was just saved."""
        share = share_done(self.spec.train, record.step, record.seconds)
        if record.validated_step < record.step:  # the last step's validation is still to come
            share = min(share, 0.999)
        for name, draw in (("sample", self._draw_sample), ("curves", self._draw_curves)):
            with self._harmless():
                began = time.monotonic()
                if section := draw(record, due=share == 1 or began >= self._next[name]):
                    self._sections[name] = section
                    self._next[name] = began + _PATIENCE * (time.monotonic() - began)
        with self._harmless():
            write_page(
                check_drawing(self.path),
                "training.html",
                spec=self.spec,
                record=record,
                share=share,
                now=time.strftime("%Y-%m-%d at %H:%M:%S %Z"),
                speed=self._history.speed(),
                voxels=record.workers * self.spec.train.batch * math.prod(self.spec.train.patch or ()),
                net=lay_out_net(self.spec),
                **self._sections,
            )

    def _draw_curves(self, record: Record, *, due: bool) -> Markup | None:
        self._history.read_to(record.log_bytes)
        if not due or not record.step:
            return None
        return render("curves.html", history=self._history, kept=record.best_step)

    def _draw_sample(self, record: Record, *, due: bool) -> Markup | None:
        validated = record.best_score is not None
        if 0 < record.validated_step == record.best_step == record.step:
            if due and not validated:
                self._predict_training_data()
            self._waiting = self._seen or self._waiting
        self._seen = {}
        if not due or not (samples := self._waiting):
            return None
        self._waiting, scores = {}, record.validation.get("outputs", {})
        rows = {node: each.panels(scores.get(node, {}).get("threshold")) for node, each in samples.items()}
        shown = list(samples.values())
        striped = any((each.codes == UNKNOWN).any() for each in shown)
        return render(
            "sample.html",
            rows=rows,
            samples=shown,
            kept=record.best_step,
            validated=validated,
            striped=striped,
        )

    def _predict_training_data(self) -> None:
        index = self.sampler.data[0]
        stack, voxel = index.stack, index.draw(np.random.default_rng(0))
        region = box_around(voxel, _UNVALIDATED_SHAPE, stack.box)
        with self.learner.averaged() as network:
            self.watch(stack, region, predict(network, stack.images, stack.scalings, region=region))

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, a page is not worth hours of training
            cause = str(error).rstrip(".") or type(error).__name__
            level = logging.DEBUG if self._warned else logging.WARNING
            log.log(level, "%s is not up to date (%s). Training goes on.", self.path, cause)
            self._warned = True

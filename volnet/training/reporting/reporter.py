"""Keep a run's `report.html` up to date, at next to no cost, and without ever ending the run."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from markupsafe import Markup

from volnet.geometry import Box
from volnet.inference.predict import predict
from volnet.report.files import check_drawing
from volnet.report.net import lay_out_net
from volnet.report.page import render, write_page
from volnet.report.sections import box_around
from volnet.spec.load import Spec
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import Stack
from volnet.training.learner import Learner
from volnet.training.record import LOG, Record
from volnet.training.reporting.history import History
from volnet.training.reporting.sample import Sample
from volnet.training.schedule import share_done
from volnet.training.validation import Stamp

REPORT = "report.html"
# Before the run's end, pictures and charts each wait for so many times what the last ones took to draw.
_PATIENCE = 200
_UNVALIDATED_SHAPE = (8, 128, 128)

log = logging.getLogger(__name__)


class Reporter:
    """The pictures show the kept weights. They come from validation's own prediction, where there is one."""

    def __init__(
        self,
        folder: Path,
        spec: Spec,
        learner: Learner,
        sampler: Sampler,
        record: Record,
        stamps: Mapping[str, Stamp],
    ) -> None:
        self.path, self.spec, self.learner, self.sampler = folder / REPORT, spec, learner, sampler
        self._history, self._stamps = History(folder / LOG), stamps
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
        """Note a prediction, in case its weights are kept."""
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
        drawn = {
            node: each.draw(self._stamps.get(node, {}) | scores.get(node, {}))
            for node, each in samples.items()
        }
        return render("sample.html", drawn=drawn, samples=samples, kept=record.best_step, validated=validated)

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

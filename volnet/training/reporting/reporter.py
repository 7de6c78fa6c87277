"""Keep a run's `report.html` up to date, at next to no cost, and without ever ending the run."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from volnet.affinities.targets import UNKNOWN
from volnet.geometry import Box
from volnet.inference.predict import predict
from volnet.report.history import History
from volnet.report.markup import Markup
from volnet.report.training import Standing, earlier_sample, net_section, sample_section, write_training_page
from volnet.report.windows import box_around
from volnet.spec.load import Spec
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import Stack
from volnet.training.learner import Learner
from volnet.training.record import LOG, Record
from volnet.training.reporting.panels import explain_colours
from volnet.training.reporting.sample import Sample, take_glimpse
from volnet.training.schedule import share_done

REPORT = "report.html"
# Before the run's end, new pictures wait until the run has gone on for so many times what the last ones took.
_PATIENCE = 200
_UNVALIDATED_SHAPE = (8, 128, 128)

log = logging.getLogger(__name__)


class Reporter:
    """The pictures show the kept weights. They come from validation's own prediction, where there is one."""

    def __init__(self, folder: Path, spec: Spec, learner: Learner, sampler: Sampler, record: Record) -> None:
        self.path, self.spec, self.learner, self.sampler = folder / REPORT, spec, learner, sampler
        self._history = History(folder / LOG)
        self._net: Markup | None = None
        self._sample: Markup | None = None
        self._seen: dict[str, Sample] = {}
        self._waiting: dict[str, Sample] = {}
        self._next_pictures, self._warned = 0.0, False
        if record.step:
            with self._harmless():
                self._sample = earlier_sample(self.path)

    def watch(self, stack: Stack, region: Box, predicted: Mapping[str, np.ndarray]) -> None:
        """Note a piece of a prediction, in case its weights are kept."""
        self._seen = {}
        with self._harmless():
            self._seen = {
                node: take_glimpse(self.spec.graph, node, objective, stack, region, predicted[node])
                for node, objective in self.learner.objectives.items()
            }

    def update(self, record: Record) -> None:
        """Show the run as it was just saved."""
        share = share_done(self.spec.train, record.step, record.seconds)
        if record.judged < record.step:  # the last step's validation is still to come
            share = min(share, 0.999)
        with self._harmless():
            self._draw(record, last=share == 1)
        with self._harmless():
            self._history.read_to(record.log_bytes)
            self._net = self._net or net_section(self.spec)
            standing = Standing(
                record.step, record.seconds, share, record.workers, record.kept, record.validation
            )
            write_training_page(self.path, self.spec, standing, self._history, self._sample, self._net)

    def _draw(self, record: Record, *, last: bool) -> None:
        began = time.monotonic()
        due, validated = last or began >= self._next_pictures, record.rank is not None
        if 0 < record.judged == record.kept == record.step:
            if due and not validated:
                self._predict_training_data()
            self._waiting = self._seen or self._waiting
        self._seen = {}
        if not due or not (glimpses := self._waiting):
            return
        self._waiting, scores = {}, record.validation.get("outputs", {})
        rows = {node: each.panels(scores.get(node, {}).get("threshold")) for node, each in glimpses.items()}
        data = "validation data" if validated else "training data, since none is held out"
        about = [
            f"The weights of step {record.kept:,}, at {next(iter(glimpses.values())).place} of the {data}."
        ]
        about += dict.fromkeys(explain_colours(each.objective) for each in glimpses.values())
        if any((each.codes == UNKNOWN).any() for each in glimpses.values()):
            about.append("Stripes have no label.")
        self._sample = sample_section(" ".join(about), rows)
        self._next_pictures = began + _PATIENCE * (time.monotonic() - began)

    def _predict_training_data(self) -> None:
        census = self.sampler.data[0]
        stack, voxel = census.stack, census.draw(np.random.default_rng(0))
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

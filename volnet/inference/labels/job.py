"""The job of `volnet predict`. PyTorch is imported only once there is work."""

import numpy as np

from volnet.inference.job import FOR_WORKERS, Names, by_node, completed
from volnet.inference.labels.opened import Labelling
from volnet.inference.labels.options import LabellingOptions
from volnet.inference.labels.stack import segmented_node
from volnet.inference.loaded import LoadedModel
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.jobs.templates import Template
from volnet.volumes import ArrayVolume


def open_job(
    loaded: LoadedModel, inputs: Names, output: Template, options: LabellingOptions, job: Job
) -> list[Stage]:
    options = completed(options, loaded.model, job)
    work = Labelling(loaded, by_node(loaded.model.spec.graph, inputs, "input"), output, options, job)
    if job.finished:
        return []
    job.preload(*FOR_WORKERS, "volnet.inference.labels.forms")
    from volnet.inference.labels.forms import stages_of  # and with it PyTorch

    return stages_of(work)


def check(loaded: LoadedModel, output: Template, options: LabellingOptions) -> list[float]:
    """Refuse what would be refused for any image, and give the thresholds."""
    model = loaded.model
    if options.runtime.device.startswith("cuda"):
        from volnet.network.build import find_device

        find_device(options.runtime.device)
    attrs = model.outputs.get(segmented_node(model, options.node), {})
    stamped = ArrayVolume(np.zeros((1, 1)), name=loaded.name, attrs=attrs)
    thresholds = options.thresholds_for(stamped, options.method_for(stamped))
    return list(output.by_threshold(thresholds))

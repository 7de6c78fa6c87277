"""A planned spec as commented YAML."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from volnet.machine import usable_memory
from volnet.spec.costs import training_memory
from volnet.spec.load import parse_spec
from volnet.training.options import SourceOptions
from volnet.training.planning.net import Plan, plan_net, plan_patch
from volnet.training.planning.survey import Survey, survey_stacks
from volnet.volumes import relative_name

_MUCH_TISSUE = 1 << 24  # voxels
_flow = json.JSONEncoder(ensure_ascii=False).encode


def plan_spec(
    stacks: Sequence[Mapping[str, str]], folder: Path, options: SourceOptions, minutes: float
) -> str:
    """The text of a spec that is to lie in `folder`. Its patch also follows the machine's memory."""
    survey = survey_stacks(stacks, options)
    if (back := os.path.relpath(Path.cwd(), folder.resolve())) != ".":
        stacks = [{key: relative_name(name, back) for key, name in each.items()} for each in stacks]
    keys = dataclasses.replace(options, zero=survey.zero).spec_keys()
    sources = [
        {**each, **keys} | ({"sparse": True} if at in survey.sparse else {}) for at, each in enumerate(stacks)
    ]
    plan = plan_net(survey, minutes)
    while True:
        spec = parse_spec(text := _spec_text(survey, plan, sources, minutes))
        shapes = spec.graph.shapes(spec.graph.patches.input_sizes(plan_patch(plan, survey)))
        if training_memory(spec.graph, shapes, plan.batch) <= usable_memory() / 4 or plan.patch_voxels < 1000:
            return text
        plan = plan._replace(patch_voxels=plan.patch_voxels // 2)


def _source(keys: Mapping[str, Any]) -> str:
    lines = [f"{key}: {_flow(value)}" for key, value in keys.items()]
    if "zero" not in keys:
        lines.append("# zero: background  # label 0 is no object; `other` if unpainted; or `unlabelled`")
    return "- " + "\n      ".join(lines)


def _target(survey: Survey, plan: Plan) -> list[str]:
    flat = "  # the labels are 2D" * survey.per_section
    if survey.thickness:
        kind = "type: objects  # the foreground, and a depth that parts objects which touch"
        return [kind, f"rim: {_flow(plan.reach)}{flat}"]
    kind = "type: affinities  # between neighbours, and further apart, which helps the net to learn shapes"
    return [kind, f"offsets: {_flow(plan.reach)}{flat}"]


def _augment(survey: Survey, depth: int) -> list[str]:
    # Much tissue varies enough by itself, and more changes only slow the learning.
    varied = bool(survey.thickness) or math.prod(survey.shape) < _MUCH_TISSUE
    lines = [f"intensity: {0.25 if varied and not survey.dark_ground else 0.1}"]
    if survey.serial and depth > 1:
        lines += ["misalign: 0.1  # chances of the faults that sections have", "missing: 0.05", "blur: 0.05"]
    lines.append(
        f"rotate: {0.7 if varied else 0.5}  # the chance of a turn about z, besides flips and transposes"
    )
    lines.append("elastic: 0.5  # the chance of a smooth warp")
    if survey.thickness:
        lines += ["zoom: 1.4  # objects differ in size", "mirror: 0.4  # and many are cut by a stack's faces"]
    elif varied:
        lines.append("zoom: 1.25  # of the turned patches")
    if survey.light:
        lines.append("transpose: false  # light blurs most along z")
    if survey.dark_ground:
        lines.append("gain: 2  # brightness differs from stack to stack, and with depth")
    if survey.dark_ground or (varied and not survey.thickness):
        lines.append("noise: 0.2")
    return lines


def _spec_text(survey: Survey, plan: Plan, sources: Sequence[Mapping[str, Any]], minutes: float) -> str:
    patch, item, key = plan_patch(plan, survey), "\n    ", "\n  "
    stride = f"{item}stride: {_flow(plan.stride)}  # coarser voxels show enough"
    on_objects = f"{key}on_objects: 0.4  # the share of patches that are placed on one"
    return f"""\
# Planned by `volnet init`. `volnet describe` shows the net, and `volnet train` trains it.
volnet: 1
network:
  unet:
    input_channels: {survey.channels}{stride * (max(plan.stride) > 1)}
    widths: {_flow(plan.widths)}  # channels at each level; double them on a GPU
    kernels: {_flow(plan.kernels)}  # z, y, x, at each level
    pools: {_flow(plan.pools)}
    padding: same
    norm: none  # `batch` needs more or larger patches to a step
    activation: {{type: leaky_relu, args: [0.1]}}
data:
  train:  # add an entry for each further volume; paths start from this file
    {item.join(map(_source, sources))}
  holdout: 0.15  # this share chooses the weights and the threshold, unless `validation:` lists volumes
  normalize: {"section  # brightness differs between sections" if survey.serial else "volume"}
target:
  {key.join(_target(survey, plan))}
train:
  minutes: {minutes:g}  # or `steps:`, with which a run repeats exactly
  patch: {_flow(patch)}  # the output's size in each step
  batch: {plan.batch}{on_objects * bool(survey.thickness)}
  loss: {{bce: 1.0{", dice: 0.5" * bool(survey.thickness)}}}
  optimizer: {"muon" if survey.thickness else "{type: muon, rate: 0.024, weight_decay: 0.1}"}
  augment:
    {item.join(_augment(survey, patch[0]))}
"""

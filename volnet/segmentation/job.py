"""Segment from files to files."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from volnet.affinities.stored import check_fits, layout_of, read_affinities, without_colour
from volnet.errors import InputError
from volnet.geometry import Box
from volnet.kernels.graph.running import index_type, using_threads
from volnet.progress import Progress, Update, silent
from volnet.segmentation import graph_file
from volnet.segmentation.cuts import Cut, Fragments, cut_graph, cuts, make_fragments, make_graph
from volnet.segmentation.settings import Settings, check_thresholds, stated_method, stated_threshold
from volnet.volumes import (
    AS_STATED,
    AS_USUAL,
    Name,
    Output,
    ReadOptions,
    Volume,
    VolumeInfo,
    WriteOptions,
    align,
    as_labels,
    as_mask,
    crop,
    fingerprint,
    open_output,
    open_volume,
    pieces,
    resolve_region,
)
from volnet.volumes.job import place_of
from volnet.volumes.names import parse_name

log = logging.getLogger(__name__)

PLACEHOLDER = "{threshold}"
_LEAST_BYTES_PER_VOXEL = 5


def _output_names(output: Name, thresholds: list[float], others: Sequence[Name | None]) -> dict[float, str]:
    text = os.fspath(output)
    if len(thresholds) > 1 and PLACEHOLDER not in text:
        raise InputError(
            f"There are {len(thresholds)} thresholds and one output, {text}. "
            f"Put {PLACEHOLDER} in its name, as in 'labels_{PLACEHOLDER}.h5'."
        )
    names = {
        each: text.replace(PLACEHOLDER, np.format_float_positional(each, trim="-")) for each in thresholds
    }
    parsed = [parse_name(name) for name in (*names.values(), *others) if name]
    if len({(place_of(name), name.dataset or "/main") for name in parsed}) < len(parsed):
        raise InputError(f"{text}, --save-fragments and --save-graph each need a name of their own.")
    return names


def _check_roles(affinities: Name | None, settings: Settings, **given: Any) -> None:
    """Refuse options of agglomeration where there is none to make."""
    for option, value in given.items():
        if value is not None and settings.method != "agglomerate":
            raise InputError(
                f"--{option.replace('_', '-')} is an option of --method agglomerate, "
                f"and the method is {settings.method}. Leave it out, or change the method."
            )
    if given["fragments"] and (given["save_fragments"] or settings.fragments_per_section):
        raise InputError(
            "--fragments takes the place of the watershed. Leave out the options for making fragments."
        )
    if affinities is None and (
        given["save_graph"] or settings.quantile is not None or settings.long_range is not None
    ):
        raise InputError("--graph holds its scores already. Leave out the options for making a graph.")


def _write(output: Output, labels: np.ndarray, count: int, noun: str) -> None:
    dtype = output.info.dtype
    if count > (2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max):
        raise InputError(
            f"{output.name} would have {count} {noun}, more than {dtype} can number. Give a wider --dtype."
        )
    for box in pieces(output.info, output.chunks):
        output.write(box, labels[box.slices].astype(dtype))
    output.commit()
    log.info("Wrote %d %s to %s.", count, noun, output.name)


def _write_cuts(made: Iterator[Cut], outputs: dict[float, Output], method: str, progress: Progress) -> None:
    for done, cut in enumerate(made, 1):
        _write(outputs[cut.threshold], cut.labels(), cut.count, "segments")
        if cut.count > max(cut.fragments.labels.size / 20, 1000):
            log.info("Most of them are tiny. --singletons background or --min-size removes those.")
        progress(Update(f"Segmenting by {method}", done, len(outputs), "outputs"))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def segment_files(
    affinities: Name | None,
    output: Name,
    *,
    method: str | None = None,
    thresholds: Sequence[float] = (),
    layout: str | None = None,
    offsets: Any = None,
    mask: Name | None = None,
    fragments: Name | None = None,
    graph: Path | None = None,
    save_fragments: Name | None = None,
    save_graph: Path | None = None,
    region: str | Box | None = None,
    region_of: Name | None = None,
    dtype: np.dtype | None = None,
    read_options: ReadOptions = AS_STATED,
    write_options: WriteOptions = AS_USUAL,
    threads: int | None = None,
    progress: Progress = silent,
    **choices: Any,
) -> None:
    """Do what `volnet segment` does. `choices` are fields of `Settings`.

    With `graph` in place of `affinities`, the saved merges of `fragments` are cut again.
    """
    source = affinities or fragments
    if source is None or (affinities is None) == (graph is None):
        raise InputError("Give AFFINITIES and OUTPUT or, to cut again, --fragments, --graph and only OUTPUT.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(using_threads(threads))
        whole = stack.enter_context(open_volume(source, read_options, output=output))
        whole = without_colour(whole, layout) if affinities else as_labels(whole)
        box = resolve_region(whole, region, region_of, read_options)
        first, attrs = crop(whole, box), whole.info.attrs

        def beside(name: Name, *, is_mask: bool) -> Volume:
            other = stack.enter_context(open_volume(name, read_options.secondary(), output=output))
            return crop(
                align(whole, as_mask(other) if is_mask else as_labels(other), resample=is_mask)[0], box
            )

        inside = beside(mask, is_mask=True) if mask else None
        given = first if graph else beside(fragments, is_mask=False) if fragments else None
        extras = {"fragments": fragments, "save_fragments": save_fragments, "save_graph": save_graph}
        method = method or ("agglomerate" if any(extras.values()) else stated_method(attrs, first.name))
        settings = Settings(method, first.info.voxel_size, **choices)
        _check_roles(affinities, settings, **extras)
        levels = check_thresholds(thresholds or [stated_threshold(attrs, method, first.name)])
        names = _output_names(output, levels, [save_fragments, save_graph])
        reading = layout_of(first, layout, offsets) if affinities else None
        check_fits(first, _LEAST_BYTES_PER_VOXEL)

        inputs = [volume for volume in (first, inside, given) if volume]
        wide = np.dtype(f"u{np.dtype(index_type(box.size)).itemsize}")
        info = VolumeInfo(
            box.shape, dtype or wide, voxel_size=first.info.voxel_size, offset=first.info.offset
        )
        common = reading and dataclasses.replace(reading, assumed=None), graph and _digest(graph), bool(mask)

        def opened(name: Name, info: VolumeInfo, *key: Any) -> Output:
            mark = fingerprint("segment", common, info.dtype, key)
            return stack.enter_context(
                open_output(name, info, fingerprint=mark, inputs=inputs, options=write_options)
            )

        untidied = dataclasses.replace(settings, min_size=0, singletons="keep")
        graph_mark = fingerprint(common, untidied, [volume.identity() for volume in inputs])
        if save_graph and graph_file.is_finished(save_graph, graph_mark, overwrite=write_options.overwrite):
            save_graph = None
        outputs = {level: opened(name, info, settings, level) for level, name in names.items()}
        outputs = {level: each for level, each in outputs.items() if not each.finished}
        kept = None
        if save_fragments:  # they keep the method and threshold that training chose, for cutting again
            chosen = {key: attrs[key] for key in ("method", "threshold") if key in attrs}
            kept = opened(
                save_fragments, info.replace(attrs=chosen), "fragments", settings.fragments_per_section
            )
        if not (outputs or save_graph or (kept and not kept.finished)):
            return

        log.info("Segmenting by %s at threshold %s.", method, ", ".join(f"{level:g}" for level in levels))
        progress(Update(f"Segmenting by {method}", 0, len(outputs), "outputs"))
        within = inside.read() if inside else None
        parts = Fragments.of(given.read(), within) if given else None
        if reading is None:
            assert graph and parts
            merges = graph_file.read_graph(graph, parts)
        elif method == "agglomerate":
            edges = read_affinities(first, reading).in_levels()
            parts = parts or make_fragments(edges, within, settings)
            merges = make_graph(parts, edges, 0.0 if save_graph else min(levels), settings)
        else:
            made = cuts(read_affinities(first, reading), list(outputs), settings, within)
            return _write_cuts(made, outputs, method, progress)
        if kept and not kept.finished:
            _write(kept, parts.labels, parts.count, "fragments")
        if save_graph:
            graph_file.write_graph(save_graph, merges, parts, graph_mark)
        _write_cuts(
            (cut_graph(parts, merges, level, settings) for level in outputs), outputs, method, progress
        )

"""`volnet describe` for a volume."""

from typing import Any

from volnet.geometry import format_shape
from volnet.jobs.status import volume_status
from volnet.machine import format_bytes
from volnet.volumes import ReadOptions

from .console import print_json, print_table, progress_bar


def describe_volume(name: str, read_options: ReadOptions, as_json: bool) -> None:
    with progress_bar() as progress:
        summary = volume_status(name, read_options, progress)
    if as_json:
        print_json(summary)
    else:
        print_table(_rows(summary))


def _rows(summary: dict[str, Any]) -> list[list[str]]:
    size, offset, chunks = summary["voxel_size"], summary["offset"], summary["chunks"]
    axes = (
        "z, y, x" if summary["channels"] == 1 else f"{'colour' if summary['colour'] else 'channel'}, z, y, x"
    )
    rows = [
        ["volume", summary["name"] + (f" ({summary['format']})" if summary["finished"] else "")],
        ["shape", f"{format_shape(summary['array_shape'])} ({axes})"],
        ["type", f"{summary['dtype']}, {format_bytes(summary['bytes'])} in memory"],
        ["voxel size", f"{format_shape(size)} nm" if size else "not stated"],
    ]
    if offset:
        rows.append(
            ["offset", f"{', '.join(f'{start:.12g}' for start in offset)} {'nm' if size else 'voxels'}"]
        )
    rows += [[key, _attribute(value)] for key, value in summary["attrs"].items()]
    if not summary["finished"]:
        return [
            *rows,
            ["unfinished", f"{int(100 * summary['done'])}% is written. Repeat its command to finish it."],
            *(
                [
                    f"stage {stage['name']}",
                    f"{stage['done']} of {stage['tasks']} done"
                    + ", next" * (stage["name"] == summary["next_stage"]),
                ]
                for stage in summary.get("stages", ())
            ),
        ]
    ends = [f"{end:.6g}" if isinstance(end, float) else str(end) for end in summary["range"] or ()]
    values = " to ".join(ends) or "none that is finite"
    if summary["not_finite"]:
        values += f", and {summary['not_finite']} NaN or infinite"
    return [
        *rows,
        ["chunks", format_shape(chunks) if chunks else "none"],
        ["values", values + (", in a sample" if summary["sampled"] else "")],
        ["seems to be", summary["kind"]],
    ]


def _attribute(value: Any) -> str:
    """Offsets as --offsets takes them, and anything else as it is."""
    if isinstance(value, list) and all(isinstance(row, list) for row in value):
        return " ".join(",".join(map(str, row)) for row in value)
    return str(value)

"""`volnet init`: write a spec that is planned from the data and the machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from volnet.files.output_file import OutputFile, check_file, holds
from volnet.options import OVERWRITE, Options, number, option, takes, text
from volnet.training.options import USUAL_MINUTES, SourceOptions
from volnet.volumes import Name
from volnet.volumes.inputs import input_paths


@dataclass(frozen=True)
class InitOptions(Options):
    out: str = option("spec.yaml", "The spec to write.", text, "PATH")
    minutes: float = option(USUAL_MINUTES, "How long the net is to train.", number(float), "M")
    source: SourceOptions = SourceOptions()
    overwrite: bool = OVERWRITE.field()


@takes(InitOptions)
def init(raw: Name, labels: Name, *, options: InitOptions) -> Path:
    """Write a commented spec for an image and its labels, and return its path."""
    from volnet.training.planning.text import plan_spec

    out, inputs = Path(options.out), input_paths([raw, labels])
    check_file(out, inputs)  # a name that cannot be written is refused before the work
    stack = {"raw": os.fspath(raw), "labels": os.fspath(labels)}
    content = plan_spec([stack], out.parent, options.source, options.minutes).encode()
    OutputFile(
        out,
        inputs=inputs,
        overwrite=options.overwrite,
        is_ours=lambda path: holds(path, content),
        reason="may hold your changes",
    ).save(content)
    return out

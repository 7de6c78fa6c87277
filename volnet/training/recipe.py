"""What shapes a run's weights. The budget does not count, nor do the engine, device and threads."""

from typing import Any

from volnet.files.recipe import Recipe, Stamp, fingerprint
from volnet.network.model import Model
from volnet.spec.dump import dump_spec, network_section
from volnet.spec.load import Spec
from volnet.training.dataset import Dataset
from volnet.training.record import Record
from volnet.volumes.freshness import sample_digest

REVISION = 1
_ORIGIN = "starting model"


def training_recipe(dataset: Dataset, origin: str | None) -> Recipe:
    """`origin` is a digest, as in the record. Keys that have their defaults are left out."""
    # The stored volumes, since labels are slow to read as codes.
    sampled = sample_digest(stored for each in dataset.volumes for stored in each.sources())
    values = _values(dataset.spec, exclude_defaults=True)
    values["data"] = values["data"], [each.identity() for each in dataset.volumes]
    return Recipe("train", REVISION, {"content of the data": sampled or None, _ORIGIN: origin}, values)


def untrained_recipe(model: Model) -> Recipe:
    return Recipe("train", REVISION, values={"set of weights": model.digest(), "spec": dump_spec(model.spec)})


def stored_stamp(record: Record, recipe: Recipe, dataset: Dataset) -> Stamp:
    """A record's stamp. Of version 1's digests, those that fit this dataset become the recipe's own."""
    if record.volnet_training > 1:
        return record.recipe
    values, stored = _values(dataset.spec), record.recipe.parts
    volumes = [(*stack.images.values(), *stack.codes.values()) for stack in dataset.stacks]
    digests = {name: fingerprint(value) for name, value in values.items()}
    digests["data"] = fingerprint(values["data"], [[each.identity() for each in some] for some in volumes])
    changed = {name: "other" for name in (*stored, *recipe.values) if stored.get(name) != digests.get(name)}
    return Recipe("train", 1, {**recipe.inputs, _ORIGIN: record.origin}, {**recipe.values, **changed}).stamp


def _values(spec: Spec, *, exclude_defaults: bool = False) -> dict[str, Any]:
    def dump(section: Any, exclude: Any = None) -> dict[str, Any]:
        return section.model_dump(mode="json", exclude=exclude, exclude_defaults=exclude_defaults)

    # Neither the volumes' names nor insisting shapes anything.
    insisting = {"__all__": {"trust_labels"}}
    data = dump(
        spec.data.renamed(lambda name: ""),
        {"train": insisting, "validation": insisting, "mixed_voxel_sizes": True},
    )
    values = {"net": network_section(spec.graph), "data": data, "target": dump(spec.target)}
    return values | {f"train.{key}": value for key, value in dump(spec.train, {"steps", "minutes"}).items()}

import contextlib

from volnet.files.recipe import Recipe
from volnet.jobs.job import Job


@contextlib.contextmanager
def open_output(name, info, *, fingerprint, revision=1, **options):
    """An output that the test writes and commits itself. `fingerprint` stands for its options."""
    with Job() as job:
        yield job.output(name, info, recipe=Recipe("test", revision, values={"key": fingerprint}), **options)

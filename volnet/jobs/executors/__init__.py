"""Who does a job's tasks: this process, Dask's workers, or shards."""

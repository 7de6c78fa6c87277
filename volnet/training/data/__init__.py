"""From a spec's volumes to batches: loading, holding out, sampling and augmentation."""

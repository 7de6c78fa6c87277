from volnet.metrics.scores import count_overlap

__all__ = ["count_overlap"]

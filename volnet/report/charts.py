from volnet.report.page import Curve

__all__ = ["Curve"]

"""Local response normalization, on each rank alone."""

from syncnorm.lrn.modules import LocalResponseNorm, local_response_norm

__all__ = ["LocalResponseNorm", "local_response_norm"]

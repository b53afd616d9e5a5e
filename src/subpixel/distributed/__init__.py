"""Training across processes: a synchronous key-value store on ``torch.distributed``."""

from subpixel.distributed.store import KVStore

__all__ = ["KVStore"]

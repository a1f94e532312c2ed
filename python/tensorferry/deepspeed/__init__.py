"""Run DeepSpeed's NVMe features on tensorferry, in place of DeepNVMe's compiled ops."""

from ._builders import install

__all__ = ["install"]

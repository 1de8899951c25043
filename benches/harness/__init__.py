"""What the files in rows/ are written with."""

from harness.model import Backend, Row, Target, benchmark
from harness.sandbox import MIB, PEERS, SUBJECT, Bundle, Sandbox, kibibytes, with_config, with_profile
from harness.timing import ROUNDS, interleave, output, timed

__all__ = [
    "MIB",
    "PEERS",
    "ROUNDS",
    "SUBJECT",
    "Backend",
    "Bundle",
    "Row",
    "Sandbox",
    "Target",
    "benchmark",
    "interleave",
    "kibibytes",
    "output",
    "timed",
    "with_config",
    "with_profile",
]

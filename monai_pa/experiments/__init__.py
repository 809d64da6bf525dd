"""The tables and figures of the paper's two experiments, and the published scores that they are compared with."""

from monai_pa.experiments.outputs import write_experiment

__all__ = ["write_experiment"]

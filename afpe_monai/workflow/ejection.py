from dataclasses import dataclass

from afpe_monai.workflow.readout import Readout


@dataclass
class BeatEjection(Readout):
    ventricle: str
    view: str = ""


class StackEjection(BeatEjection): ...

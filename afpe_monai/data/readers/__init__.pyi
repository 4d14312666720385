from .dicom.stack import count_acquisitions as count_acquisitions
from .search import find_inputs as find_inputs
from .tensors import read_mask as read_mask
from .tensors import read_radiograph as read_radiograph
from .tensors import read_video as read_video
from .tensors import read_volume as read_volume

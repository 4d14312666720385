from .radiograph import read_radiograph as read_radiograph
from .search import find_inputs as find_inputs
from .stack import count_acquisitions as count_acquisitions
from .video import read_video as read_video
from .volume import read_mask as read_mask
from .volume import read_volume as read_volume

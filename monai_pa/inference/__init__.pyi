from .config_targets import Segmentation as Segmentation
from .config_targets import scans_to_segment as scans_to_segment
from .model_selection import ModelSelector as ModelSelector
from .segmenter import Segmenter as Segmenter

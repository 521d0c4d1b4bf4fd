from . import models as models
from . import ops as ops
from .config import ModelConfig as ModelConfig
from .inference.predictor import Predictor as Predictor
from .integrations.deformable_extension import provide_deformable_attention as provide_deformable_attention
from .integrations.patch import patch as patch
from .losses.criterion import SetCriterion as SetCriterion
from .losses.matcher import HungarianMatcher as HungarianMatcher
from .models.postprocess import PostProcess as PostProcess
from .models.postprocess import PostProcessPanoptic as PostProcessPanoptic
from .models.postprocess import PostProcessSegm as PostProcessSegm
from .nn.deformable_attention import MSDeformAttn as MSDeformAttn
from .runtime.backends import backend as backend
from .structures.nested import NestedTensor as NestedTensor
from .structures.targets import Targets as Targets
from .training.config import TrainConfig as TrainConfig
from .training.trainer import Trainer as Trainer
from .weights.entries import build_model as build_model
from .weights.entries import detr_resnet50 as detr_resnet50
from .weights.entries import detr_resnet50_dc5 as detr_resnet50_dc5
from .weights.entries import detr_resnet50_dc5_panoptic as detr_resnet50_dc5_panoptic
from .weights.entries import detr_resnet50_panoptic as detr_resnet50_panoptic
from .weights.entries import detr_resnet101 as detr_resnet101
from .weights.entries import detr_resnet101_dc5 as detr_resnet101_dc5
from .weights.entries import detr_resnet101_panoptic as detr_resnet101_panoptic
from .weights.pretrained import from_pretrained as from_pretrained

__version__: str

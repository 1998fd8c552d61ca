"""GLM-4.7-Flash, which has DeepSeek V3's layers."""

from latentserve.workers.models.families import deepseek_v3
from latentserve.workers.models.family import Family

FAMILY = Family(("glm4_moe_lite",), "Glm4MoeLiteConfig", deepseek_v3.spec)

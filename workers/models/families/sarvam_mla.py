"""Sarvam 105B, which has DeepSeek V3's layers. transformers' config class translates the publisher's keys."""

from latentserve.workers.models.families import deepseek_v3
from latentserve.workers.models.family import Family

FAMILY = Family(("sarvam_mla",), "SarvamMLAConfig", deepseek_v3.spec)

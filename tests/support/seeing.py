"""Requests with images, for an engine in this process."""

import hashlib
from types import SimpleNamespace

import tiny_vision
import torch

from latentserve.workers.engine.encoder import Encoder
from latentserve.workers.protocol.messages import Image, Key, Sampling, Submit


def image_submit(folder, pieces, name="request", sampling=None, **fields):
    """`pieces` are texts and image files."""
    tokens, spans = tiny_vision.prompt(folder, pieces)
    files = [piece for piece in pieces if isinstance(piece, bytes)]
    images = tuple(Image(hashlib.sha256(data).digest(), own, data) for data, own in zip(files, spans, strict=True))
    return Submit(Key(name, 0, 0), tokens, sampling or Sampling(0, 4, temperature=0), images=images, **fields)


def watch_tower(engine):
    """Return a list that gets each part that the tower encodes."""
    tower, parts = engine.encoder.tower, []
    encode = tower.encode
    tower.encode = lambda part: parts.append(part) or encode(part)
    return parts


def noise_image(seed, spans):
    """An image for `with_noise_tower`."""
    data = bytes([seed, sum(length for _, length in spans)])
    return Image(data, spans, data)


def with_noise_tower(engine):
    """Let any text model take images. Their rows are seeded noise, in parts of four."""

    def preprocess(data):
        seed, rows = data
        noise = torch.randn(
            rows, engine.executor.runner.decoder.model.hidden, generator=torch.Generator().manual_seed(seed)
        )
        return [SimpleNamespace(rows=len(part), noise=part) for part in noise.split(4)]

    tower = SimpleNamespace(fingerprint="", preprocess=preprocess, encode=lambda part: part.noise)
    engine.encoder = engine.scheduler.encoder = Encoder(tower, engine.transfers.wake, engine._outside_step)
    return engine

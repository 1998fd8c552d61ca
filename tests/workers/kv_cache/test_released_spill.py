import shutil

import pytest
import released
import torch
from engines import open_rank, scored
from paths import DUMPS

from latentserve.workers.protocol.messages import Scope


@pytest.mark.parametrize(("kind", "dtype"), released.CASES)
def test_a_spill_of_the_first_release_is_still_a_hit_with_the_same_logits(tmp_path, kind, dtype):
    spill = shutil.copytree(DUMPS / "spill-1", tmp_path / "spill")
    model = released.write_checkpoint(kind, tmp_path / "model")
    engine = open_rank(model, dtype=dtype, spill_dir=str(spill)).engine
    cached, found = scored(engine, released.PROMPT, scope=Scope("released"))
    _, cold = scored(engine, released.PROMPT, scope=Scope("other"))
    assert cached == 32
    torch.testing.assert_close(found[0], cold[0], atol=1e-4 if dtype == "float32" else 1e-2, rtol=0)

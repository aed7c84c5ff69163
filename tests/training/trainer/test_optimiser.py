import json

import pytest
import torch

from storage.errors import InputError
from storage.events import Saved
from storage.folder import Folder
from training.trainer.optimiser import INDEX, Optimiser


def test_a_checkpoint_with_an_adapter_on_experts_is_refused_by_name(tmp_path):
    name, folder = "model.layers.0.mlp.experts.lora_A.default.weight", Folder(tmp_path)
    index = folder.write(f"checkpoint/{INDEX}", json.dumps({"ranks": 1, "updates": 1, "shapes": {name: [8]}}).encode())
    with pytest.raises(InputError, match=f"adapter has {name}.*replay.sources"):
        Optimiser({}, torch.device("cpu"), 1).load(
            folder, Saved(what="checkpoint", step=1, path="checkpoint", files=[index])
        )

"""Lightning's demo Transformer under its own DeepSpeed strategy. Arguments: a folder to work in, and the stage."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.demos import Transformer
from lightning.pytorch.strategies import deepspeed as strategy

from ..stacks import machine
from ..stacks.inputs import CUDA

WORDS = 50


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Transformer(WORDS, ninp=32, nhid=48, dropout=0)
        self.losses = []

    def training_step(self, tokens, _):
        loss = self.loss(tokens)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, tokens, _):
        self.losses.append(self.loss(tokens).item())

    def loss(self, tokens):
        return torch.nn.functional.nll_loss(self.model(tokens[:, :-1], tokens[:, 1:]), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main(folder, stage):
    machine.prepare("stock" if os.environ.get("DS_OVERLAY") == "0" else "fixed")
    if not CUDA:  # Lightning refuses DeepSpeed on CPUs
        strategy.CUDAAccelerator = CPUAccelerator
        strategy.DeepSpeedStrategy.root_device = torch.device("cpu", 0)  # it must have an index
        strategy._validate_device_index_selection = lambda _: None
    lightning.seed_everything(0)
    model, tokens = LanguageModel(), torch.randint(WORDS, (16, 9))
    trainer = lightning.Trainer(
        strategy=f"deepspeed_stage_{stage}",
        devices=2,
        precision="bf16-true" if CUDA else "32-true",
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        max_epochs=2,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, *(torch.utils.data.DataLoader(data, batch_size=2) for data in (tokens, tokens[:4])))
    (folder / f"losses{os.environ['RANK']}.json").write_text(json.dumps(model.losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

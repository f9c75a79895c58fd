"""A Lightning program, which starts its own second rank."""

import lightning
import torch

from tests.frameworks.training import Model, Samples, Stream, command_line, length_batches, outcome, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.validated = Model(), []

    def training_step(self, batch, _):
        return self.model(**batch)["loss"]

    def validation_step(self, batch, _):
        self.validated += batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveEveryStep(lightning.pytorch.callbacks.ModelCheckpoint):
    """The checkpoint after step 3 is 3.ckpt."""

    def __init__(self, folder):
        super().__init__(folder, "{step}", auto_insert_metric_name=False, every_n_train_steps=1, save_top_k=-1)


def new_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"enable_checkpointing": bool(options.get("callbacks"))}
    return lightning.Trainer(accelerator="cpu", **{"max_epochs": 2} | quiet | saving | options)


def fit(loader, validation=None, *, seed=0, checkpoint=None, **options):
    lightning.seed_everything(seed, workers=True, verbose=False)
    module = Module()
    new_trainer(**options).fit(module, loader, validation, ckpt_path=checkpoint)
    return module.model.record() | {"validated": module.validated}


def main():
    loader_class, folder = command_line()
    ranks = {"devices": 2, "strategy": "ddp"}
    by_hand = ranks | {"use_distributed_sampler": False}

    def shuffled(**options):
        return loader_class(Samples(), 2, shuffle=True, num_workers=2, **options)

    def by_length(kind=loader_class, **options):
        return kind(Samples(), batch_sampler=length_batches(**options), num_workers=1)

    results = {
        "shuffled": fit(shuffled(), loader_class(Samples(), 4, num_workers=1), **ranks),
        "accumulating": fit(shuffled(persistent_workers=True), accumulate_grad_batches=4, **ranks),
        "stream": fit(loader_class(Stream(), 4, num_workers=2), **ranks),
        "uninterrupted": fit(shuffled(), callbacks=[SaveEveryStep(folder)], **ranks),
        "resumed": fit(shuffled(), checkpoint=folder / "8.ckpt", **ranks),
        "resumed at the last batch": fit(shuffled(), checkpoint=folder / "6.ckpt", **ranks),
    }
    if loader_class is not torch.utils.data.DataLoader:
        results |= {
            "shard": fit(shuffled(shard=True), **ranks),
            "seed": fit(shuffled(seed=5), callbacks=[SaveEveryStep(folder / "seed")], **ranks),
            "seed resumed": fit(shuffled(seed=5), checkpoint=folder / "seed/8.ckpt", **ranks),
            "lengths": fit(by_length(shard=True), **by_hand),
            "lengths in torch's loader": fit(by_length(torch.utils.data.DataLoader, shard=True), **by_hand),
            "lengths with Lightning's sampler": outcome(lambda: fit(by_length(shard=True), **ranks)),
            "lengths without shard": outcome(lambda: fit(by_length(), **by_hand)),
        }
    report(folder, results)


if __name__ == "__main__":
    main()

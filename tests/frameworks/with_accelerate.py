"""What each rank runs under `accelerate launch`: a loop of Accelerate's own, and the transformers Trainer."""

import datasets
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration

from tests.frameworks.training import (
    LENGTH,
    Model,
    Samples,
    Stream,
    command_line,
    length_batches,
    outcome,
    report,
    sample,
    seed_everything,
)


def loop(loader, *, skip=0, **configuration):
    seed_everything(0)
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=4, dataloader_config=DataLoaderConfiguration(**configuration)
    )
    recorder, gathered = Model(), []
    model, optimizer, loader = accelerator.prepare(recorder, torch.optim.SGD(recorder.parameters(), 0.1), loader)
    for batches in (accelerator.skip_first_batches(loader, skip) if skip else loader, loader):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            gathered += accelerator.gather_for_metrics(batch["index"].tolist(), use_gather_object=True)
    return recorder.record() | {"gathered": gathered}


def train(loader_class, dataset, folder, checkpoint=None):
    """With no loader class, the Trainer makes its own loader."""

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            shuffle = isinstance(dataset, Samples)
            return self.accelerator.prepare(loader_class(dataset, 2, shuffle=shuffle, num_workers=2))

    seed_everything(0)
    model = Model()
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True, max_steps=12, save_steps=8,
        learning_rate=0.1, per_device_train_batch_size=2, dataloader_num_workers=2, remove_unused_columns=False,
    )  # fmt: skip
    kind = Trainer if loader_class else transformers.Trainer
    kind(model, arguments, train_dataset=dataset).train(resume_from_checkpoint=checkpoint)
    return model.record()


def main():
    loader_class, folder = command_line()

    def shuffled(**options):
        return loader_class(Samples(), 2, shuffle=True, num_workers=2, **options)

    def by_length(**options):
        return loader_class(Samples(), batch_sampler=length_batches(**options), num_workers=1)

    rows = datasets.Dataset.from_dict({"index": range(LENGTH)}).to_iterable_dataset(4)
    stream = rows.shuffle(seed=1, buffer_size=4).map(sample, input_columns="index")
    results = {
        "shuffled": loop(shuffled()),
        "uneven": loop(loader_class(Samples(), 5, num_workers=1, persistent_workers=True)),
        "split": loop(shuffled(), split_batches=True, use_seedable_sampler=True),
        "stream": loop(loader_class(Stream(), 2, num_workers=2)),
        "skipping": loop(shuffled(), skip=2),
        "Trainer": train(loader_class, Samples(), folder / "given"),
        "Trainer resumed": train(loader_class, Samples(), folder / "rest", folder / "given/checkpoint-8"),
        "Trainer on a stream": train(loader_class, stream, folder / "stream"),
        "Trainer's own loader": train(None, Samples(), folder / "own"),
        "Trainer's own loader resumed": train(None, Samples(), folder / "rest", folder / "own/checkpoint-8"),
    }
    if loader_class is not torch.utils.data.DataLoader:
        import shmstage.torch

        results["shard"] = outcome(lambda: loop(shuffled(shard=True)))
        results["seed"] = outcome(lambda: loop(shuffled(seed=5)))
        results["lengths"] = loop(by_length())
        results["lengths with shard"] = outcome(lambda: loop(by_length(shard=True)))
        results["lengths dispatched"] = outcome(lambda: loop(by_length(), dispatch_batches=True))
        shmstage.torch.enable()
        results["lengths enabled"] = loop(by_length())
        results["shard enabled"] = outcome(lambda: loop(shuffled(shard=True)))
        results["seed enabled"] = outcome(lambda: loop(shuffled(seed=5)))
    report(folder, results)


if __name__ == "__main__":
    main()

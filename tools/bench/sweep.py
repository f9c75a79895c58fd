"""Three trainers on the same JPEGs: fed by one loader through a Broadcast, or by a torch loader each."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import loaders
from harness import FORK, Case, Figures, Worker

import shmstage

TRAINERS, LARGEST_SHARE = 3, 0.1


def trainer(batches: Callable[[], Iterable[Any]]) -> Callable[[Any], tuple[int, float]]:
    """Serves an epoch of a small network, and gives how many images that was and the CPU time of its steps."""
    import torch

    network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 5, 2), torch.nn.Flatten(), torch.nn.LazyLinear(10))
    network(torch.zeros(1, 3, 28, 28))
    optimiser = torch.optim.SGD(network.parameters(), 0.01)

    def epoch(_: Any) -> tuple[int, float]:
        count, stepping = 0, 0.0
        for images, labels in batches():
            start = time.thread_time()
            small = torch.tensor(images[:, ::8, ::8].numpy() if torch.is_tensor(images) else images[:, ::8, ::8])
            loss = torch.nn.functional.cross_entropy(
                network(small.permute(0, 3, 1, 2) / 255), torch.tensor(labels.tolist())
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            count, stepping = count + len(images), stepping + time.thread_time() - start
        return count, stepping

    return epoch


def sweep(shares_a_loader: bool) -> Figures:
    """The second epoch is timed. Every loader has persistent workers, one for each core."""
    import torch

    torch.set_num_threads(1)
    photographs, decoded, decoding = loaders.photographs(), FORK.Value("q"), FORK.Value("d")

    def decode(index: int) -> Any:
        start, image = time.thread_time(), photographs.load(index)
        with decoded.get_lock():
            decoded.value += 1
            decoding.value += time.thread_time() - start
        return image

    dataset, stream = loaders.Samples(len(photographs), decode), shmstage.Broadcast(capacity=4)
    options: dict[str, Any] = {"num_workers": loaders.WORKERS, "persistent_workers": True}

    def with_a_torch_loader() -> Callable[[Any], Any]:
        loader = torch.utils.data.DataLoader(dataset, loaders.BATCH, **options)
        return trainer(lambda: loader)

    def subscribed() -> Callable[[Any], Any]:
        subscription = stream.subscribe()
        return trainer(lambda: (subscription.get() for _ in range(len(dataset) // loaders.BATCH)))

    def feeder() -> Callable[[Any], Any]:
        loader = shmstage.Loader(dataset, loaders.BATCH, **options)
        return lambda _: [stream.put(batch) for batch in loader]

    sides = [subscribed] * TRAINERS + [feeder] if shares_a_loader else [with_a_torch_loader] * TRAINERS
    workers = [Worker(side) for side in sides]
    try:
        for worker in workers:
            worker.answer()
        for _ in ("warming up", "measured"):
            decoded.value, decoding.value, start = 0, 0.0, time.monotonic()
            for worker in workers:
                worker.ask(True)
            counts, stepping = zip(*[worker.answer() for worker in workers][:TRAINERS], strict=True)
        seconds = time.monotonic() - start
    finally:
        for worker in workers:
            worker.stop()
    share = max(stepping) / len(dataset) / (decoding.value / decoded.value)
    if set(counts) != {len(dataset)} or share > LARGEST_SHARE:
        raise ValueError(f"the trainers saw {counts} images, and a step took {share:.2f} of its decoding")
    return {"s": seconds, "decodings of each image": decoded.value / len(dataset), "step to decoding": share}


CASES = {
    "sweep": Case(
        "an epoch of three trainers",
        {"shmstage, one loader": partial(sweep, True), "torch, a loader each": partial(sweep, False)},
        lower_is_better=True,
    )
}

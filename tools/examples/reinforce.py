"""Learns to balance gymnasium's CartPole with several actors, one of which is killed. Needs `pip install gymnasium`.

actors ---observations---> policy (a Service, which answers in batches)
  |                          ^
  episodes (the newest)      weights (a Broadcast)
  '--------> learner --------'
"""

import multiprocessing
import os
import signal

import click
import gymnasium
import numpy as np

import shmstage

DISCOUNT, RATE, BATCH = 0.99, 0.5, 4


def chance_of_right(observations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-observations @ weights))


def serve(policy: shmstage.Service, published: shmstage.Broadcast) -> None:
    def decide(observations: list[np.ndarray]) -> np.ndarray:
        nonlocal model
        if shmstage.wait([news], timeout=0):
            model = news.get()
        return chance_of_right(np.stack(observations), model["weights"])

    news = published.subscribe(latest=True)
    model = news.get()
    policy.serve(decide, max_batch_size=32)


def act(number: int, count: int, policy: shmstage.Service, episodes: shmstage.StagingArea, steps: np.ndarray) -> None:
    environment, random = gymnasium.make("CartPole-v1"), np.random.default_rng(number)
    with episodes.producing():
        for _ in range(count):
            observation, _ = environment.reset(seed=int(random.integers(1 << 30)))
            gradients, is_over = [], False
            while not is_over:
                chance = policy.call(observation)
                action = int(random.random() < chance)
                gradients.append((action - chance) * observation)
                observation, _, has_fallen, is_done, _ = environment.step(action)
                is_over = has_fallen or is_done
                steps[number] += 1
            episodes.put(np.array(gradients))


def improved(weights: np.ndarray, batch: list[np.ndarray]) -> np.ndarray:
    """One step of REINFORCE. An episode has the gradient of each action's log-probability."""
    returns = np.concatenate([np.cumsum(DISCOUNT ** np.arange(len(episode)))[::-1] for episode in batch])
    gradient = (returns - returns.mean()) @ np.concatenate(batch)
    return weights + RATE * gradient / (np.linalg.norm(gradient) + 1e-9)


@click.command(help=__doc__.partition("\n")[0])
@click.option("--actors", "actor_count", type=click.IntRange(2, 64), default=3, show_default=True)
@click.option("--episodes", "count", type=click.IntRange(20), default=150, show_default=True, help="For each actor.")
def main(actor_count: int, count: int) -> None:
    policy, published = shmstage.Service(), shmstage.Broadcast(object)
    episodes = shmstage.StagingArea(
        "float64", (-1, 4), capacity=16, on_full="drop_oldest", producers=actor_count, on_peer_lost="ignore"
    )
    steps = shmstage.SharedArray.zeros(actor_count, "int64")
    published.put({"weights": (weights := np.zeros(4))})
    server = multiprocessing.Process(target=serve, args=(policy, published), daemon=True)
    actors = [
        multiprocessing.Process(target=act, args=(number, count, policy, episodes, steps), daemon=True)
        for number in range(actor_count)
    ]
    for process in (server, *actors):
        process.start()

    lengths, batch, victim = [], [], actors[0].pid
    for episode in episodes:  # until every actor has finished or is lost
        lengths.append(len(episode)), batch.append(episode)
        if len(batch) == BATCH:
            weights, batch = improved(weights, batch), []
            published.put({"weights": weights})
        if victim and steps[0] > 100:
            os.kill(victim, signal.SIGKILL)
            victim = None
    policy.close()
    killed = sum(process.join() or process.exitcode == -signal.SIGKILL for process in (server, *actors))
    click.echo(f"{len(lengths)} episodes learned from, {episodes.stats().dropped} dropped; {killed} actor killed")
    click.echo(f"Steps of each actor: {steps.tolist()}")
    click.echo(
        f"An episode lasted {np.mean(lengths[:12]):.0f} steps at first, and {np.mean(lengths[-20:]):.0f} at last"
    )


if __name__ == "__main__":
    main()

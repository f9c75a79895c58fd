"""Decodes VIDEO once, at its own pace, for two processes: a recorder that writes every frame to RECORDING without loss,
and a slow motion detector that always looks at the newest. Needs `pip install av`.
"""

import multiprocessing
import time
from pathlib import Path
from typing import Any

import av
import click
import numpy as np

import shmstage

DETECTOR_SECONDS = 0.2  # as a large model would take
CHANGE = 25  # levels of 255, above which a pixel has moved


def record(stream: shmstage.Broadcast, path: Path, rate: Any) -> None:
    with stream.subscribe() as frames, path.open("xb") as file, av.open(file, "w", "matroska") as output:
        track, count = output.add_stream("ffv1", rate, pix_fmt="bgr0"), 0
        for count, frame in enumerate(frames, 1):
            if count == 1:
                track.height, track.width, _ = frame["pixels"].shape
            output.mux(track.encode(av.VideoFrame.from_ndarray(frame["pixels"])))
        output.mux(track.encode())
    click.echo(f"recorder: wrote {count} frames")


def detect(stream: shmstage.Broadcast) -> None:
    with stream.subscribe(latest=True) as frames:
        before, count = None, 0
        for count, frame in enumerate(frames, 1):  # noqa: B007
            now = frame["pixels"].mean(axis=2)
            if before is not None and before.shape == now.shape:
                click.echo(f"frame {frame['number']}: {np.mean(abs(now - before) > CHANGE):.0%} has moved")
            before = now
            time.sleep(DETECTOR_SECONDS)
        click.echo(f"detector: saw {count} frames and skipped {frames.missed}")


def read_with(reader: Any, stream: shmstage.Broadcast, *arguments: Any) -> None:
    try:
        reader(stream, *arguments)
    except shmstage.PeerLostError:
        raise SystemExit(1) from None  # the decoder says why


def decode(video: Any, stream: shmstage.Broadcast, seconds_per_frame: float) -> None:
    start = time.monotonic()
    with stream.producing():
        for number, frame in enumerate(video.decode(video=0)):
            time.sleep(max(start + number * seconds_per_frame - time.monotonic(), 0))
            stream.put({"number": number, "pixels": frame.to_ndarray(format="rgb24")})


@click.command(help=__doc__)
@click.argument("video", type=click.File("rb"))
@click.argument("recording", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--speed", type=click.FloatRange(0, min_open=True), default=1.0, help="Times the video's own pace.")
def main(video: Any, recording: Path, speed: float) -> None:
    if recording.exists() or not recording.parent.is_dir():
        raise click.BadParameter("it must be a new file in a folder that exists", param_hint="RECORDING")
    stream = shmstage.Broadcast({"number": "int64", "pixels": "uint8"}, capacity=8, subscribers=2, producers=1)
    readers = []
    try:
        with av.open(video) as opened:
            if not opened.streams.video:
                raise click.BadParameter("it has no video track", param_hint="VIDEO")
            rate = opened.streams.video[0].guessed_rate or 25
            for arguments in ((record, stream, recording, rate), (detect, stream)):
                readers.append(multiprocessing.get_context("spawn").Process(target=read_with, args=arguments))
                readers[-1].start()
            decode(opened, stream, 1 / float(rate) / speed)
    except (av.FFmpegError, OSError) as error:
        raise click.BadParameter(f"it is not a whole video ({error.strerror})", param_hint="VIDEO") from None
    finally:
        for reader in readers:
            reader.join()
    raise SystemExit(int(any(reader.exitcode for reader in readers)))


if __name__ == "__main__":
    main()

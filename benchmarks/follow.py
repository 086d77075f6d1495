"""Following one object, beside SAM 2.1 tiny in PyTorch, in the same run. It needs the `train` extra.

    python benchmarks/follow.py VIDEOS [--frames N] [--videos N] [--rounds N]

VIDEOS is a dataset of videos with masks. SAM takes seconds a frame, so both are scored on N frames of each video,
evenly spaced: we follow through every frame, and SAM sees only those.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from stream import CUP, following, write_720p
from timing import COMMAND, OUT, interleaved, process
from transformers import Sam2VideoModel, Sam2VideoProcessor

from cafcn_deploy import Predictor
from cafcn_deploy.backends.cpu.host import processor_name, usable_cores
from cafcn_deploy.datasets.videos import open_videos
from cafcn_deploy.evaluation.measures import iou
from cafcn_training.data.labelling import MODEL

FRAMES = 900


@torch.inference_mode()
def sam_follows(sam, processor, frames, first):
    """Each later frame's mask, and the seconds that it took. Its memory fills over seven frames, and slows it."""
    session = processor.init_video_session(dtype=torch.float32)
    for number, frame in enumerate(frames):
        began = time.perf_counter()
        if number == 0:
            processor.add_inputs_to_inference_session(session, frame_idx=0, obj_ids=1, input_masks=first)
        logits = sam(inference_session=session, frame=processor(images=frame, return_tensors="pt").pixel_values[0])
        mask = cv2.resize(logits.pred_masks[0, 0].numpy(), frame.shape[1::-1]) > 0
        if number:
            yield mask, time.perf_counter() - began


def compare(videos, count):
    sam, processor = Sam2VideoModel.from_pretrained(MODEL).eval(), Sam2VideoProcessor.from_pretrained(MODEL)
    ours, theirs, seconds = [], [], []
    with Predictor() as predictor:
        for video in videos:
            frames, numbers = list(video.frames()), np.linspace(0, len(video) - 1, count + 1).astype(int)
            first, *truths = (video.read_labels(video.masks[number]) > 0 for number in numbers)
            results = list(predictor.stream(frames, follow=first))
            masks, times = zip(*sam_follows(sam, processor, [frames[n] for n in numbers], first), strict=True)
            ours += map(iou, (results[number].mask > 127 for number in numbers[1:]), truths)
            theirs += map(iou, masks, truths)
            seconds += times
    print(f"IoU on {len(ours)} frames of {len(videos)} videos: ours {np.mean(ours):.3f}, SAM {np.mean(theirs):.3f}")
    return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--frames", type=int, default=4)
    parser.add_argument("--videos", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} cores, torch {torch.__version__}")
    sam = compare(open_videos(options.dataset)[: options.videos], options.frames)
    with tempfile.TemporaryDirectory() as folder:
        video, codec = write_720p(folder, FRAMES)
        command = *COMMAND, "run", "--video", video, *following([CUP]), "--out", OUT
        (ours,) = interleaved({"ours": lambda: process(*command).seconds / FRAMES}, options.rounds).values()
    print(f"SAM 2.1 tiny, on frames in memory: {1000 * sam:.0f} ms a frame")
    print(f"--follow on a 720p {codec} file, the whole process: {1000 * ours:.2f} ms a frame, {sam / ours:.0f}× faster")


if __name__ == "__main__":
    main()

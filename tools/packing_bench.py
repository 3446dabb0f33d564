#!/usr/bin/env python3
"""Measure models that `packwise.pack` packed against their float32 selves, and print a JSON object for each.

    packing_bench.py [vision] [speech] [text] [--types Q4_K,Q8_0] [-r 5]
    packing_bench.py --load CHECKPOINT [--types Q4_K]

    vision  google/vit-base-patch16-224 on the photographs that scikit-image and scikit-learn ship; times one picture
    speech  openai/whisper-tiny on sentences that espeak-ng speaks; times one transcription
    text    sentence-transformers/all-MiniLM-L6-v2 on the same sentences; times them as one batch

`error` is the norm of the difference in logits (for speech, along float32's transcript) or embeddings, over the norm of
float32's. `speedup` is the median over R interleaved pairs; -r 0 times nothing. With --load, it prints how far peak
resident memory grows while a checkpoint loads with `PackConfig` (Linux only).
"""

import argparse
import copy
import json
import re
import statistics
import subprocess
import tempfile
from functools import partial
from importlib import resources
from typing import Any

import torch
import transformers
from PIL import Image
from scipy import signal
from scipy.io import wavfile
from torch import Tensor

import packwise
from transformers_bench import forget_peak_rss, peak_rss, seconds

PHOTOGRAPHS = {
    "skimage.data": "astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png coins.png grass.png"
    " gravel.png hubble_deep_field.jpg moon.png motorcycle_left.png page.png retina.jpg rocket.jpg",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
SENTENCES = [
    "The train to the coast leaves early in the morning.",
    "Please put the red book back on the top shelf.",
    "My sister is learning to play the piano.",
    "It rained all day, so we stayed at home.",
    "How much does a cup of coffee cost here?",
    "The children built a small house in the garden.",
    "Turn left at the second corner and cross the bridge.",
    "She wrote a long letter to her old teacher.",
]


class Vision:
    def __init__(self) -> None:
        name, pictures = "google/vit-base-patch16-224", []
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)
        for package, files in PHOTOGRAPHS.items():
            pictures += [Image.open(str(resources.files(package) / file)).convert("RGB") for file in files.split()]
        self.pixels = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt").pixel_values
        self.expected = self.model(self.pixels).logits

    def work(self, model: Any) -> None:
        model(self.pixels[:1])

    def agreement(self, model: Any) -> dict[str, Any]:
        logits = model(self.pixels).logits
        differs = logits.argmax(-1) != self.expected.argmax(-1)
        return {
            "same_top1": f"{(~differs).sum()}/{len(differs)}",
            "float32_confidence_where_not": self.expected.softmax(-1).amax(-1)[differs].tolist(),
            "error": error(logits, self.expected),
        }


class Speech:
    def __init__(self) -> None:
        name = "openai/whisper-tiny"
        self.model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        sounds = list(map(spoken, SENTENCES))
        self.features = self.processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
        self.ids = self.transcribe(self.model, self.features)
        self.expected = self.logits(self.model)

    @staticmethod
    def transcribe(model: Any, features: Tensor) -> Tensor:
        return model.generate(features, language="en", max_new_tokens=40, return_dict_in_generate=True).sequences

    def logits(self, model: Any) -> Tensor:
        is_text = self.ids != self.processor.tokenizer.eos_token_id
        return model(self.features, decoder_input_ids=self.ids).logits[is_text]

    def work(self, model: Any) -> None:
        self.transcribe(model, self.features[:1])

    def agreement(self, model: Any) -> dict[str, Any]:
        both = (self.ids, self.transcribe(model, self.features))
        texts = zip(*(self.processor.decode(ids, skip_special_tokens=True) for ids in both), strict=True)
        others = [(theirs, ours) for theirs, ours in texts if words(theirs) != words(ours)]
        return {
            "same_words": f"{len(SENTENCES) - len(others)}/{len(SENTENCES)}",
            "float32_and_packed_where_not": others,
            "error": error(self.logits(model), self.expected),
        }


class Text:
    def __init__(self) -> None:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.model = transformers.AutoModel.from_pretrained(name)
        self.inputs = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
        self.expected = self.work(self.model)

    def work(self, model: Any) -> Tensor:
        states = model(**self.inputs).last_hidden_state * self.inputs.attention_mask[..., None]
        return torch.nn.functional.normalize(states.sum(1))

    def agreement(self, model: Any) -> dict[str, Any]:
        embeddings = self.work(model)
        cosines = torch.cosine_similarity(embeddings, self.expected)
        return {"lowest_cosine": cosines.min().item(), "error": error(embeddings, self.expected)}


TASKS: dict[str, Any] = {"vision": Vision, "speech": Speech, "text": Text}


def spoken(sentence: str) -> Any:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file.name, sentence], check=True)
        rate, samples = wavfile.read(file.name)
    return signal.resample_poly(samples / 32768, 16000, rate)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def error(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).norm() / theirs.norm()).item()


def compare(task: Any, kind: str, runs: int) -> dict[str, Any]:
    packed = copy.deepcopy(task.model)
    report = packwise.pack(packed, kind)
    result = {"float32_bytes": report.bytes_before, "packed_bytes": report.bytes_after} | task.agreement(packed)
    if runs:
        pairs = [[seconds(partial(task.work, model)) for model in (task.model, packed)] for _ in range(runs + 1)][1:]
        result["float32_s"], result["packed_s"] = map(statistics.median, zip(*pairs, strict=True))
        result["speedup"] = statistics.median(dense / ours for dense, ours in pairs)
    return result


def loading(checkpoint: str, kind: str) -> dict[str, Any]:
    config, settings = transformers.AutoConfig.from_pretrained(checkpoint), packwise.PackConfig(kind)
    # Importing the model's code is not part of loading it.
    cls = getattr(transformers, config.architectures[0])
    forget_peak_rss()
    before = peak_rss()
    report = cls.from_pretrained(checkpoint, quantization_config=settings).packing_report
    return {
        "dense_bytes": report.bytes_before,
        "packed_bytes": report.bytes_after,
        "rss_growth_bytes": peak_rss() - before,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--types", default="Q4_K")
    parser.add_argument("--load", metavar="CHECKPOINT")
    parser.add_argument("-r", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no task {', '.join(unknown)}; choose from {', '.join(TASKS)}")
    if args.load:
        print(json.dumps(loading(args.load, args.types)))
        return
    torch.set_grad_enabled(False)
    for name in args.tasks or TASKS:
        task = TASKS[name]()
        for kind in args.types.split(","):
            print(json.dumps({"task": name, "type": kind} | compare(task, kind, args.r)), flush=True)


if __name__ == "__main__":
    main()

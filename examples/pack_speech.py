"""Pack a speech model as it loads, and transcribe the first 30 seconds of some WAV files. Needs scipy.

espeak-ng -w hello.wav "Hello, how are you today?"
python examples/pack_speech.py hello.wav [--model openai/whisper-tiny] [--type Q8_0]
"""

import argparse

import numpy as np
from scipy import signal
from scipy.io import wavfile
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import packwise

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", nargs="+")
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--type", default="Q8_0")
args = parser.parse_args()

processor = AutoProcessor.from_pretrained(args.model)
packing = packwise.PackConfig(args.type, weights="float")
model = AutoModelForSpeechSeq2Seq.from_pretrained(args.model, quantization_config=packing)
print(model.packing_report)

wanted_rate = processor.feature_extractor.sampling_rate
for path in args.recordings:
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1)
    mono -= mono.mean()
    sound = signal.resample_poly(mono / (np.abs(mono).max() or 1), wanted_rate, rate)
    ids = model.generate(**processor(sound, sampling_rate=wanted_rate, return_tensors="pt"))
    print(f"{path}: {processor.decode(ids[0], skip_special_tokens=True).strip()}")

"""Pack a vision model that is already loaded, and name what is in some pictures. Needs pillow.

python examples/pack_vision.py PICTURE... [--model google/vit-base-patch16-224] [--type Q4_K]
"""

import argparse

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import packwise

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pictures", nargs="+")
parser.add_argument("--model", default="google/vit-base-patch16-224")
parser.add_argument("--type", default="Q4_K")
args = parser.parse_args()

processor = AutoImageProcessor.from_pretrained(args.model)
model = AutoModelForImageClassification.from_pretrained(args.model)
print(packwise.pack(model, args.type, weights="float"))

for path in args.pictures:
    with Image.open(path) as picture, torch.no_grad():
        logits = model(**processor(picture.convert("RGB"), return_tensors="pt")).logits[0]
    probability, label = logits.softmax(-1).max(-1)
    print(f"{path}: {model.config.id2label[label.item()]} ({probability:.0%})")

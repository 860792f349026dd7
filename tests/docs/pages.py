"""The code in the manual. Run on each rank, this executes all of it, in a folder that has the scripts.

A Python block whose first line is a comment with a file name is a whole script. Any other is a fragment,
which may use the names in `readers_names` and those of its page's earlier fragments.
"""

import re
import runpy
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import syncnorm

ROOT = Path(__file__).parents[2]
GUIDES = ["index", "pitfalls", "convert", "memory", "migrating", "batchnorm", "lrn", "binary"]
PAGES = ["README.md", *(f"docs/{guide}.md" for guide in GUIDES)]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def script_name(block):
    return (named := re.match(r"# (\w+\.py)\n", block)) and named[1]


def save_scripts(folder):
    for page in PAGES:
        for block in filter(script_name, blocks(page, "python")):
            (folder / script_name(block)).write_text(block)


def readers_names():
    """What a reader's own training script has."""
    layers = OrderedDict(conv1=nn.Conv2d(3, 8, 3), bn=nn.BatchNorm2d(8), relu=nn.ReLU())
    layers |= dict(conv2=nn.Conv2d(8, 8, 6), flatten=nn.Flatten(), fc=nn.Linear(8, 2))
    model = nn.Sequential(layers)
    loader = [(torch.randn(2, 3, 8, 8), torch.randint(2, (2,))) for _ in range(4)]
    names = dict(torch=torch, nn=nn, syncnorm=syncnorm, world=syncnorm.init(), model=model, loader=loader)
    names |= dict(images=loader[0][0], labels=loader[0][1], criterion=nn.CrossEntropyLoss())
    return names | dict(optimizer=torch.optim.SGD(model.parameters(), lr=0.01))


def run_fragments(page):
    names = readers_names()
    if page == "docs/batchnorm.md":  # which is about models that have the layers already
        syncnorm.convert(names["model"])
    for number, block in enumerate(blocks(page, "python"), 1):
        if not script_name(block):
            exec(compile(block, f"block {number} of {page}", "exec"), names)


if __name__ == "__main__":
    with syncnorm.patch(fuse=True):
        runpy.run_path("train.py")
    for page in PAGES:
        run_fragments(page)
    runpy.run_path("synced.py")
    runpy.run_path("diverges.py")  # last, since it ends the job

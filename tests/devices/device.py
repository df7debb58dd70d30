"""Runs on a stand-in for a device, with only NumPy and ncnn. Each line of its input names a .param file to run."""

import json
import os
import sys
from pathlib import Path

import ncnn
import numpy as np


def run(param, outputs):
    """With ncnn's default options, as an app would."""
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, "VK_ICD_FILENAMES" in os.environ
    assert not net.load_param(str(param)) and not net.load_model(str(param.with_suffix(".bin")))
    results = []
    with net.create_extractor() as extractor:
        for name, blob in dict(np.load(param.with_name("feed.npz"))).items():
            extractor.input(name, ncnn.Mat(blob).clone())
        for name in outputs:
            status, mat = extractor.extract(name)
            assert status == 0
            results.append(np.array(mat.numpy()))
    np.savez(param.with_name("results.npz"), *results)


for line in sys.stdin:
    path, names = json.loads(line)
    run(Path(path), names)
    print("done", flush=True)
os._exit(0)  # ncnn may crash while it takes its GPU down

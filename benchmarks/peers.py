"""Peer scripts, timed as complete processes. `python peers.py NAME JSON` runs one."""

import json
import sys
from pathlib import Path

import torch

HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"


def _load_pipeline(model):
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained(model).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _save_samples(pipeline, n, batch_size, steps, eta, directory):
    Path(directory).mkdir(parents=True)
    for start in range(0, n, batch_size):
        size = min(batch_size, n - start)
        images = pipeline(batch_size=size, num_inference_steps=steps, eta=eta).images
        for index, image in enumerate(images, start):
            image.save(Path(directory, f"{index:06}.png"))


def sample_to_directory(model, n, steps, out):
    _save_samples(_load_pipeline(model), n, n, steps, 0.0, out)


def score_cells(model, n, batch_size, etas, steps, reference, inception, out):
    import numpy as np
    from torch_fidelity import metric_fid, utils

    pipeline, reference_statistics = _load_pipeline(model), dict(np.load(reference))
    options = {"cuda": HAS_CUDA, "verbose": False, "feature_extractor_weights_path": inception}
    network = utils.create_feature_extractor("inception-v3-compat", ["2048"], **options)
    lines = ["eta,steps,fid"]
    for eta, step_count in ((eta, step_count) for eta in etas for step_count in steps):
        directory = f"{out}/{eta}-{step_count}"
        _save_samples(pipeline, n, batch_size, step_count, eta, directory)
        statistics = metric_fid.fid_input_id_to_statistics(
            1, network, "2048", input1=directory, **options
        )
        statistics["mu"] = statistics["mu"].astype(reference_statistics["mu"].dtype)
        fid = metric_fid.fid_statistics_to_metric(statistics, reference_statistics, False)[
            metric_fid.KEY_METRIC_FID
        ]
        lines.append(f"{eta},{step_count},{fid}")
    Path(out, "table.csv").write_text("\n".join(lines))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))

"""Times one call of a public function. `python functions.py NAME JSON` prints its seconds."""

import json
import sys
import time

import numpy as np

import repro


def measure_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def _prepare_sampling(source, n):
    import torch

    model = repro.load_model(source, evaluations=2 * n)
    return model, torch.randn(n, 3, 8, 8, device=model.device), repro.timesteps(2, "linear")


def time_sample(source, n):
    return measure_call(repro.sample, *_prepare_sampling(source, n), 0.0)


def time_encode(source, n):
    return measure_call(repro.encode, *_prepare_sampling(source, n))


def time_load_model(source):
    return measure_call(repro.load_model, source)


def time_compute_fid(path, reference):
    return measure_call(repro.compute_fid, path, reference)


def time_estimate_fid(path, reference):
    with np.load(reference) as statistics:
        mu, sigma = statistics["mu"], statistics["sigma"]
    return measure_call(repro.estimate_fid, np.load(path), mu, sigma)


def time_compute_inception_score(path):
    import torch_fidelity  # noqa: F401 - otherwise the timed call imports it

    from repro.scoring.inception_score import compute_inception_score

    features = np.load(path)
    classifier = np.random.default_rng(0).normal(0, 0.1, (1008, features.shape[1]))
    arguments = features.__getitem__, len(features), classifier.astype(np.float32)
    return measure_call(compute_inception_score, *arguments)


def time_compute_precision_recall(path, reference):
    import torch_fidelity  # noqa: F401

    from repro.scoring.precision_recall import compute_precision_recall

    return measure_call(compute_precision_recall, np.load(path), np.load(reference))


if __name__ == "__main__":
    print(globals()[sys.argv[1]](**json.loads(sys.argv[2])))

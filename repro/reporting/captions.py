"""Figure captions and paths. Planning imports this module, so it must not import Matplotlib."""

from pathlib import Path

# Each figure's caption, in report order. The report replaces {metric} with the metric's name.
CHART_CAPTIONS = {
    "paper": "{metric} vs. the paper's value, with the relative deviation",
    "distance": "{metric} vs. NFE",
    "time": "Sampling time vs. NFE",
    "training-fid": "{metric} during training",
}
IMAGE_FIGURE_CAPTIONS = {
    "samples": "Samples from the same x_T in every cell",
    "consistency": "Consistency: the same x_T at every S, with DDIM (η = 0)",
    "interpolation": "Spherical interpolation between two latents, with DDIM (η = 0)",
    "reconstruction": "Reconstruction: images encoded and decoded in S steps",
    "loss": "Training loss",
}


def get_figure_path(output_directory: Path, dataset_name: str, figure_name: str) -> Path:
    return output_directory / f"{dataset_name}-{figure_name}.png"


def get_training_fid_path(output_directory: Path, dataset_name: str) -> Path:
    return output_directory / f"{dataset_name}-training-fid.csv"

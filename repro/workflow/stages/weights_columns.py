"""The columns that describe a model, in table.csv and table2.csv."""

from repro.core.types import Record


def get_weights_columns(model: Record) -> Record:
    """Return the table columns that describe the model record `model`."""
    columns = {key: model.get(key) for key in ("weights", "weights_sha256", "tensors_sha256")}
    if "initial_weights" in model:
        columns |= {key: model[key] for key in ("initial_weights", "training_images")}
        columns |= {f"training_{key}": model["training"][key] for key in ("steps", "batch_size")}
    return columns

"""Recognises weights by their tensors, whichever file or layout they were loaded from."""

import hashlib
import inspect
from contextlib import suppress
from typing import TYPE_CHECKING

from repro.core.architectures import PAPER_SHAPES, build_paper_unet_config, get_image_shape
from repro.core.errors import InputError
from repro.core.types import HUB_MODEL, Record, Weights
from repro.models.spec import PAPER_SCHEDULER, ModelSpec
from repro.storage.files import get_cache_directory, read_record, write_record

if TYPE_CHECKING:
    from diffusers import UNet2DModel

HUB_TENSORS_SHA256 = "010e43f6e12c889563d9d4445d65644b6dab214de7db20de110e7b7e7151008c"
# These do not affect sampling. The number of attention heads is compared on the network itself.
_IGNORED_CONFIG_KEYS = ("dropout", "attention_head_dim", "sample_size", "num_train_timesteps")


def describe_tensors(unet: "UNet2DModel", spec: ModelSpec) -> Record:
    """Return the entries of a model record that identify its content."""
    return {
        "tensors_sha256": hash_tensors(unet),
        "paper_network": _match_paper_network(unet, spec),
    }


def hash_tensors(unet: "UNet2DModel") -> str:
    """Hash the names, shapes and float32 values of the tensors, as diffusers names them."""
    digest = hashlib.sha256()
    for name, tensor in sorted(unet.state_dict().items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.float().contiguous().cpu().numpy().astype("<f4", copy=False))
    return digest.hexdigest()


def _match_paper_network(unet: "UNet2DModel", spec: ModelSpec) -> str | None:
    """Return the data set for which the paper uses this architecture and schedule, or None."""

    def normalize_config(config: Record) -> Record:
        parameters = inspect.signature(type(unet)).parameters
        values = {key: config.get(key, parameter.default) for key, parameter in parameters.items()}
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in values.items()
            if key not in _IGNORED_CONFIG_KEYS
        }

    is_single_head = all(getattr(layer, "heads", 1) == 1 for layer in unet.modules())
    if is_single_head and spec.scheduler == PAPER_SCHEDULER:
        for dataset_name, shape in PAPER_SHAPES.items():
            is_same_config = normalize_config(spec.unet) == normalize_config(
                build_paper_unet_config(dataset_name)
            )
            if is_same_config and get_image_shape(spec.unet) == shape:
                return dataset_name
    return None


def register_weights(record: Record) -> None:
    """Cache the tensor hash of one of the authors' files, so that converted copies match."""
    path = get_cache_directory() / "identities" / f"{record['tensors_sha256']}.json"
    write_record(path, {"weights": record["weights"]})


def list_known_weights() -> dict[str, str]:
    """Return the `weights` label of every registered tensor hash."""
    known_weights = {}
    for path in sorted(get_cache_directory().glob("identities/[!.]*.json")):
        with suppress(InputError):
            known_weights[path.stem] = read_record(path)["weights"]
    return known_weights


def identify_weights(record: Record, known_weights: dict[str, str]) -> Record:
    """Return `record`, relabelled if its tensors are among `known_weights`."""
    label = known_weights.get(record.get("tensors_sha256", ""))
    return record | {"weights": label} if label and record["paper_network"] else record


def get_initial_weights_label(record: Record) -> str:
    """Return the label that a fine-tuned model stores for its initial weights, `record`."""
    is_hub_model = record["tensors_sha256"] == HUB_TENSORS_SHA256 and record["paper_network"]
    return HUB_MODEL if is_hub_model else record.get("weights", Weights.OTHER)

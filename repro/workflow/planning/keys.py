"""The parts of cache keys that job names and sample directories have in common."""

from repro.core.types import Cell
from repro.revisions import get_revision
from repro.storage.files import compute_fingerprint
from repro.workflow.planning.plan import Plan


def get_sampling_key(
    plan: Plan, model_name: str, seed: int, precision: str, ignores_spacing: bool = False
) -> tuple[object, ...]:
    spacing = "linear" if ignores_spacing else plan.get_dataset(model_name).spacing
    return get_revision("sampler"), spacing, seed, precision


def get_sampler_key(plan: Plan, cell: Cell) -> str:
    """Return the key of the source code of a solver or a custom sampler, and its arguments."""
    custom_sampler, kwargs = plan.get_custom_sampler(cell), plan.get_sampler_row(cell).kwargs
    key = custom_sampler.key if custom_sampler else str(get_revision("solvers"))
    if file_key := plan.sampler_file_keys.get(cell.eta):
        key = compute_fingerprint(key, file_key)
    return compute_fingerprint(key, kwargs) if kwargs else key

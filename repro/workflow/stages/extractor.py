"""The size of a feature vector, and the check that the Inception file matches the plan."""

from repro.workflow.planning.inputs import check_unchanged, create_extractor, get_extractor_name
from repro.workflow.planning.plan import Plan


def count_features(plan: Plan, model_name: str) -> int:
    return plan.extractor.get_feature_count(plan.inputs[model_name].sample_shape)


def load_extractor(plan: Plan) -> None:
    """Load a custom Inception file now, and raise if it is not the one that was planned."""
    if plan.extractor.weights and plan.extractor.metric == "inception":
        _ = plan.extractor.network
        check_extractor(plan)


def check_extractor(plan: Plan) -> None:
    current_name = get_extractor_name(create_extractor(plan.config))
    check_unchanged(plan.extractor.weights, plan.extractor_name, current_name)

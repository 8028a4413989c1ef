import pytest

from repro.config.loader import load_config
from repro.config.schema import Config
from repro.core.architectures import PAPER_SHAPES, build_paper_unet_config
from repro.models.sources import PUBLISHED_CHECKPOINTS
from repro.verification import paper
from repro.workflow.execution.cost_estimate import estimate_run_cost
from repro.workflow.planning import state
from repro.workflow.planning.planner import create_plan


def test_config_yaml_matches_schema_defaults():
    config = load_config()
    assert config == Config(out="results/paper", datasets=config.datasets)
    assert {name: d.spacing for name, d in config.datasets.items()} == paper.SPACING


@pytest.mark.parametrize("preset", ["paper", "published"])
def test_full_presets_plan_all_50_cells(preset, tmp_path):
    plan = create_plan(load_config([preset], [f"out={tmp_path}"]))
    cells = [
        (job.dataset_name, cell)
        for job in state.list_pending_jobs(plan)
        if job.rule == "fid"
        for cell in job.cells
    ]
    assert len(cells) == 50 and set(cells) == set(paper.FID)
    assert [plan.inputs[name].unet for name in PAPER_SHAPES] == [
        *map(build_paper_unet_config, PAPER_SHAPES)
    ]
    cost = estimate_run_cost(plan)
    assert cost.evaluations == 5 * 50_000 * ((10 + 20 + 49 + 96 + 1000) + 1180)
    assert cost.training_steps == (1_600_000 if preset == "paper" else 0)


def test_presets_use_published_checkpoint_urls():
    for preset in ("published", "quick"):
        for name, dataset in load_config([preset]).get_selected_datasets().items():
            assert dataset.model == PUBLISHED_CHECKPOINTS[name].url


def test_layers_overlay_in_order(tmp_path):
    config_path = tmp_path / "mine.yaml"
    config_path.write_bytes(
        "\ufeffonly: CelebA\r\ntraining:\r\n  learning_rate: 1e-4\r\nseed: 1".encode()
    )
    cells = "grid.cells=[{eta: hat, steps: 20}, {eta: 0, steps: 10}]"
    config = load_config(
        ["quick", str(config_path)],
        ["seed=2", "scoring.metric=Pixels", cells, "datasets.celeba.images=a #1"],
    )
    assert (config.out, config.seed, config.sampling.n) == ("results/mine", 2, 2048)
    assert (config.training.learning_rate, config.training.steps) == (1e-4, 800_000)
    assert {name: d.images for name, d in config.get_selected_datasets().items()} == {
        "celeba": "a #1"
    }
    assert config.grid.list_cells() == [(0.0, 10), ("hat", 20)]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("sampling.precison=auto", "sampling.precison is not a setting (did you mean precision?)"),
        ("datasets.digits.spacing=cubic", "datasets.digits.spacing"),
        ("grid.steps=[0]", "grid.steps"),
        ("grid.steps=[true]", "not true or false"),
        ("grid.steps=1001", "from 1 to T = 1000"),
        ("grid.eta=-1", "negative"),
        ("grid.eta=[0, 2]", "no real value"),
        ("grid.eta=[]", "grid.eta"),
        ("grid.eta=[0,", "cannot read"),
        ("sampling.n=1", "sampling.n"),
        ("training.learning_rate=nan", "training.learning_rate"),
        ("training.accumulation=999", "must not exceed"),
        ("only=[mnist]", "'mnist' is not among"),
        ("datasets.CIFAR-10.model=train", "write this name as cifar10"),
        ("datasets.mine.model=train", "needs `images`"),
        ("datasets.digits.network.channels=[12]", "multiples of groups"),
        ("datasets.digits.network.channels=[8, 8, 8, 8, 8]", "halves its images 4 times"),
        ("datasets.digits.images=nowhere", "nowhere does not exist"),
        ("datasets.digits.model=nowhere", "nowhere does not exist"),
        ("datasets.celeba=null", "`only` chooses"),
        ("datasets.cifar.images=x", "did you mean cifar10"),
        ("seed", "key.path=value"),
    ],
)
def test_invalid_setting_is_rejected_before_any_write(cli, tmp_path, setting, cause):
    assert cli("run", "demo", "--out", tmp_path / "out", "--set", setting).is_input_error(cause)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "contains no settings"),
        ("seed: 1\nseed: 2", 'duplicate key "seed"'),
        ("seed: 1\n\tonly: x", "line 2"),
        ("seed: !!python/object/apply:os.getpid []", "python/object"),
    ],
)
def test_invalid_config_file_is_rejected(cli, tmp_path, content, cause):
    (tmp_path / "mine.yaml").write_text(content)
    assert cli("run", "demo", "--out", tmp_path / "out", tmp_path / "mine.yaml").is_input_error(
        cause
    )

"""Models as code, pinned hub models, and several models in one table."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDIMScheduler, UNet2DModel
from support import (
    ROOT,
    TINY,
    edit_json,
    probe_models_in_process,
    random_images,
    run_stages,
    save_tiny_pipeline,
    tiny_plan,
)

import repro
from repro.core.types import Weights
from repro.diffusion.schedule import compute_alpha_bar
from repro.models.custom_code import CustomFunction
from repro.models.sources import locate_model
from repro.verification.verdict import Row, judge_row
from repro.workflow.execution.cost_estimate import print_cost_estimate
from repro.workflow.planning.custom_models import inspect_custom_model
from repro.workflow.stages.check import print_verdicts

pytestmark = pytest.mark.usefixtures("two_threads")

UNET = """
from diffusers import UNet2DModel
def load():
    return UNet2DModel.from_pretrained("model/unet", low_cpu_mem_usage=False)
"""
# The exact ε of Gaussian data with standard deviation `scale`, in a closure.
GAUSSIAN = """
import numpy as np, torch
def load():
    scale = {scale}
    alpha_bar = torch.linspace(0.99, 0.01, 50)
    def predict(x, t):
        a = alpha_bar[t].view(-1, 1, 1, 1)
        return x.mul_((1 - a).sqrt() / (a * scale**2 + 1 - a))
    predict.alpha_bar = alpha_bar
    return predict
"""
TENSOR_SCALE, PYTHON_SCALE = "torch.tensor(np.load('scale.npy'))", "float(np.load('scale.npy'))"


@pytest.fixture
def run(tmp_path, tiny_model, monkeypatch):
    probe_models_in_process(monkeypatch, tmp_path)
    shutil.copytree(tiny_model, "model")
    np.savez("images.npz", images=random_images(9))

    def read_table(model, other_models=(), edit=lambda: None, report=False, **settings):
        dataset = {"model": model, "other_models": dict(other_models), "images": "images.npz"}
        overlay = {"only": ["mine"], "datasets": {"mine": dataset}, "grid": {"steps": 3}}
        read_table.plan = tiny_plan("out", overlay, settings)
        edit()
        read_table.rules = run_stages(read_table.plan, report)
        return pd.read_csv("out/table.csv")

    return read_table


def write_gaussian_model(scale_expression, scale=0.5):
    Path("gaussian.py").write_text(GAUSSIAN.format(scale=scale_expression))
    np.save("scale.npy", np.float32(scale))


def test_function_matches_saved_model_in_every_row_figure_and_table2(run):
    Path("network.py").write_text(UNET)
    settings = {"grid": {"samplers": "unipc"}, "table2": {"n": 2, "steps": 2}}
    expected, expected_error = run("model", **settings), pd.read_csv("out/table2.csv")["error"]
    table = run("network:load", report=True, **settings)
    np.testing.assert_allclose(table["fid"], expected["fid"], rtol=1e-3)
    np.testing.assert_allclose(pd.read_csv("out/table2.csv")["error"], expected_error, rtol=1e-2)
    assert list(table["evaluations"]) == [3] * 3 and set(table["precision"]) == {"as given"}
    assert set(table["model_source"]) == {"network:load"} and "model" not in table
    assert Path("out/mine-interpolation.png").exists()
    assert set(table["weights"]) == {Weights.OTHER}
    assert judge_row(Row("cifar10", 0, 10, 50_000, 13.36, weights=Weights.OTHER)).verdict != "pass"


@pytest.mark.parametrize(
    ("prediction_type", "expression"),
    [
        ("v_prediction", "UNet2DModel.from_pretrained('second', subfolder='unet')"),
        ("sample", "DDPMPipeline.from_pretrained('second').unet"),
        ("epsilon", "UNet2DModel.from_pretrained('second/unet')"),
    ],
)
def test_unet_uses_its_saved_scheduler(run, prediction_type, expression):
    save_tiny_pipeline("second", {"prediction_type": prediction_type, "beta_end": 0.01})
    imports = "from diffusers import DDPMPipeline, UNet2DModel"
    Path("network.py").write_text(f"{imports}\ndef load():\n    return {expression}")
    actual, expected = map(repro.load_model, ["network:load", "second"], ["float32"] * 2)
    np.testing.assert_array_equal(actual.alpha_bar, expected.alpha_bar)
    x, t = torch.randn(2, 3, 8, 8), torch.tensor([300, 900])
    torch.testing.assert_close(actual(x, t), expected(x, t), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("attribute", "cause"), [("", "return its `unet`"), (".unet", "zero terminal SNR")]
)
def test_pipeline_and_unsupported_scheduler_are_rejected(run, attribute, cause):
    save_tiny_pipeline("second", {"rescale_betas_zero_snr": True})
    body = f"return diffusers.DDPMPipeline.from_pretrained('second'){attribute}"
    Path("network.py").write_text(f"import diffusers\ndef load():\n    {body}")
    with pytest.raises(repro.InputError, match=cause):
        repro.load_model("network:load")


def test_unet_with_missing_source_needs_alpha_bar(run):
    lines = [
        "import diffusers, shutil",
        "def load():",
        "    unet = diffusers.UNet2DModel.from_pretrained(shutil.copytree('model/unet', 'a/b/c'))",
        "    shutil.rmtree('a')",
        "    return unet",
        "def load_with_schedule():",
        "    unet = load()",
        "    unet.alpha_bar = [0.9, 0.1]",
        "    return unet",
    ]
    Path("network.py").write_text("\n".join(lines))
    with pytest.raises(repro.InputError, match="its scheduler is unknown"):
        repro.load_model("network:load")
    assert list(repro.load_model("network:load_with_schedule").alpha_bar) == [0.9, 0.1]


def test_initial_model_can_be_one_of_the_other_models(run):
    table = run("train", {"initial": "model"}, datasets={"mine": {"init_from": "model"}})
    assert list(table["weights"][::2]) == [Weights.FINE_TUNED, Weights.OTHER]
    assert table["fid"].notna().all()


@pytest.mark.parametrize(
    ("expression", "changed_scale"),
    [(TENSOR_SCALE, np.nextafter(np.float32(0.5), 1)), (PYTHON_SCALE, 0.5001)],
)
def test_only_changed_weights_rerun_cells(run, expression, changed_scale):
    for scale, is_sampled in (0.5, True), (0.5, False), (changed_scale, True), (0.5, False):
        write_gaussian_model(expression, scale)
        assert run("gaussian:load")["fid"].notna().all()
        assert ("sample" in run.rules) == is_sampled


@pytest.mark.parametrize(("relative_error", "is_sampled"), [(1e-5, False), (1e-3, True)])
def test_rounding_on_other_hardware_does_not_rerun_cells(run, relative_error, is_sampled):
    write_gaussian_model(PYTHON_SCALE)
    run("gaussian:load")
    (path,) = Path("out/work/loaded").glob("*/probe.json")
    edit_json(path, hardware="another GPU")
    write_gaussian_model(PYTHON_SCALE, 0.5 * (1 + 5 * relative_error))
    run("gaussian:load")
    assert ("sample" in run.rules) == is_sampled


def test_weights_changed_during_run_are_not_stored_under_old_key(run):
    write_gaussian_model(TENSOR_SCALE)
    table = run("gaussian:load", edit=lambda: np.save("scale.npy", np.float32(0.5001)))
    assert table["reason"].str.contains("changed after the run began").all()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (None, "cannot be imported: ModuleNotFoundError"),
        ("open('/home/private/weights.pt')", "directory: 'weights.pt'"),
        ("return 3", "returned int, not a UNet2DModel or a callable"),
        ("return lambda x, t: x[:, :1]", "(2, 1, 8, 8), not a float tensor of shape (2, 3, 8, 8)"),
        ("return lambda x, t: x / 0", "NaN or infinity"),
        ("return lambda x, t: 255 * x", "far outside [-1, 1]"),
        ("return lambda x, t: x.view(2, 3, 8, 8)", "raised an error: RuntimeError"),
        ("f = lambda x, t: x; f.alpha_bar = [0.1, 0.9]; return f", "strictly decreasing"),
        ("f = lambda x, t: x; f.image_shape = 4, 4, 3; return f", "it is for 4×4 images"),
    ],
)
def test_failing_model_fails_only_its_cells(run, body, cause):
    if body:
        Path("broken.py").write_text(f"def load():\n    {body}")
    table = run("model", {"mine": "broken:load"}, grid={"eta": 0})
    assert list(table["verdict"]) == ["not comparable", "fail"] and cause in table["reason"][1]


def test_known_failures_are_printed_before_any_job(run, capsys):
    Path("direct.py").write_text("def predict(x, t, *rest, scale=1):\n    return x")
    dataset = {"model": "model", "other_models": {"b": "direct:predict"}, "images": "images.npz"}
    grid = {"samplers": ["direct:predict", "absent.module:sample"]}
    print_cost_estimate(
        tiny_plan("out", {"only": ["mine"], "datasets": {"mine": dataset}, "grid": grid})
    )
    notices = [line for line in capsys.readouterr().out.splitlines() if "will fail" in line]
    assert len(notices) == 2
    assert "mine/b will fail: direct:predict requires the arguments (x, t);" in notices[0]
    assert "absent.module:sample will fail: the module absent is neither" in notices[1]


def test_failing_baseline_still_gives_report_and_is_retried(run, capsys):
    Path("network.py").write_text(UNET.replace("model/unet", "later/unet"))
    Path("later/unet").mkdir(parents=True)
    table = run("network:load", {"saved": "model"}, report=True, table2={"n": 2, "steps": 2})
    assert list(table["fid"].notna()) == [False, False, True, True]
    assert print_verdicts(run.plan) == 1 and "Table 2 fails" in capsys.readouterr().out
    shutil.copytree("model", "later", dirs_exist_ok=True)
    assert run("network:load", {"saved": "model"})["fid"].notna().all()


def test_crash_of_probe_process_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("crash.py").write_text("import os\nos._exit(1)")
    *_, model = inspect_custom_model("crash:load", (8, 8, 3), tmp_path, uses_cpu=True)
    assert model.function == CustomFunction.find("crash:load")
    assert model.probe == {"failure": "crash:load cannot be loaded: the process crashed"}


def test_added_model_leaves_baseline_and_relabelling_recomputes_nothing(run, evaluations):
    save_tiny_pipeline("second", seed=1)
    baseline = run("model")
    scores = {path: path.stat().st_mtime_ns for path in Path("out/work/scores").rglob("*.json")}
    evaluations.clear()
    table = run("model", {"b": "second", "same": "./model"})
    assert run.rules == ["load", "sample", "features", "fid", "table"]
    assert sum(evaluations) == 20 * 5  # the two rows share their first evaluation
    assert all(path.stat().st_mtime_ns == time for path, time in scores.items())
    assert list(table["model"]) == ["baseline"] * 2 + ["b"] * 2 + ["same"] * 2
    assert list(table["model_source"][::2]) == ["model", "second", "model"]
    assert list(table["fid"][:2]) == list(table["fid"][4:]) == list(baseline["fid"])
    assert list(json.loads(Path("out/run.json").read_text())["datasets"]) == ["mine"]
    assert str(Path.cwd()) not in Path("out/run.json").read_text()

    swapped = run("second", {"first": "model"})
    assert run.rules == ["table"] and list(swapped["fid"]) == list(table["fid"][2:])
    assert list(swapped["fid"][:2]) != list(baseline["fid"])


def test_training_checkpoint_does_not_take_the_schedule_of_another_model(run):
    save_tiny_pipeline("second", {"beta_end": 0.01})
    dataset = TINY["datasets"]["digits"]
    assert run("train", {"b": "second"}, datasets={"mine": dataset})["fid"].notna().all()
    shutil.rmtree("out/work/trained")  # as before the training ends
    (checkpoint,) = Path("out/work/training").glob("*/final-*.pt")
    np.testing.assert_array_equal(repro.load_model(checkpoint).alpha_bar, compute_alpha_bar())


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("other_models={Baseline: a/b}", "Baseline is a duplicate"),
        ("other_models={a: train}", "cannot be train"),
        ("other_models={a: missing.pt}", "does not exist"),
        ("model=network.py:load", "write network:load,"),
        ("model=models/network.py", "write network:FUNCTION,"),
        (f"model={ROOT}/examples/quantize.py", "write quantize:FUNCTION,"),
        ("init_from=network:load", "init_from needs saved weights"),
    ],
)
def test_invalid_model_setting_is_rejected(cli, tmp_path, setting, cause):
    outcome = cli("run", "demo", "--out", tmp_path, "--set", f"datasets.digits.{setting}")
    assert outcome.is_input_error(cause)


def test_load_model_and_sample_command_take_a_function(run, cli):
    Path("network.py").write_text(UNET)
    unet = UNet2DModel.from_pretrained("model/unet", low_cpu_mem_usage=False)
    x, t = torch.randn(2, 3, 8, 8), torch.tensor([5, 900])
    torch.testing.assert_close(repro.load_model("network:load")(x, t).cpu(), unet(x, t).sample)
    options = "--steps", 3, "--eta", 1, "--spacing", "linear", "--n", 4
    for name, source in ("a.npz", "network:load"), ("b.npz", "model"):
        assert cli("sample", "--model", source, *options, "--out", name).status == 0
    assert np.abs(np.load("a.npz")["images"].astype(int) - np.load("b.npz")["images"]).max() <= 1
    outcome = cli(
        "sample", "--model", "network:load", *options, "--out", "c", "--precision", "tf32"
    )
    assert outcome.is_input_error("runs as given")
    with pytest.raises(repro.InputError, match="cannot be imported: AttributeError"):
        repro.load_model("network:missing")


@torch.no_grad()
def test_sample_and_encode_take_a_unet(tiny_model):
    unet = UNet2DModel.from_pretrained(tiny_model / "unet", low_cpu_mem_usage=False)
    scheduler = DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(4)
    expected = x_T = torch.randn(2, 3, 8, 8)
    for t in scheduler.timesteps:
        expected = scheduler.step(unet(expected, t).sample, t, expected).prev_sample
    tau = repro.timesteps(4, "linear")
    torch.testing.assert_close(repro.sample(unet, x_T, tau, 0), expected, rtol=1e-3, atol=1e-3)
    assert repro.encode(unet, x_T, tau).equal(repro.encode(lambda *a: unet(*a).sample, x_T, tau))


def test_every_hub_request_has_the_pinned_revision(tmp_path, tiny_model, monkeypatch):
    snapshot, requests = shutil.copytree(tiny_model, tmp_path / "commit"), []

    def download(repository, revision=None, **_):
        requests.append((repository, revision))
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert locate_model("owner/name@refs/pr/1") == snapshot
    assert requests == [("owner/name", "refs/pr/1"), ("owner/name", "commit")]


def test_example_matches_torch_per_channel_quantization(tiny_model):
    unet = UNet2DModel.from_pretrained(tiny_model / "unet", low_cpu_mem_usage=False)
    originals = {name: tensor.clone() for name, tensor in unet.state_dict().items()}
    runpy.run_path(ROOT / "examples" / "quantize.py")["quantize_weights"](unet)
    for name, actual in unet.state_dict().items():
        if (expected := originals[name]).ndim > 1:
            scales = expected.flatten(1).abs().amax(1) / 127
            zero_points = torch.zeros(len(scales), dtype=torch.int32)
            expected = torch.fake_quantize_per_channel_affine(
                expected, scales, zero_points, 0, -127, 127
            )
        torch.testing.assert_close(actual, expected)

"""`ddim-repro compare`, and the confidence interval of a difference."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats
from support import ROOT

from repro.scoring.distance import measure_distance
from repro.scoring.statistics import Statistics
from repro.storage.files import write_table
from repro.verification.claims import compare_with_baseline, compare_with_ddim
from repro.verification.comparison import compare_cells, compare_models
from repro.verification.verdict import Row

RESULTS = ROOT / "results"
BLOCKS_A, BLOCK_NOISE = np.random.default_rng(0).normal(size=(2, 32))
BLOCKS_B = BLOCKS_A + 0.1 * BLOCK_NOISE
ROW_A = Row(
    "cifar10",
    0.0,
    10,
    2048,
    30.0,
    0.3,
    metric="FID",
    reference="training set",
    reference_sha256="1" * 64,
    inception="inception-2015-12-05",
    inception_sha256="a" * 64,
    influences=tuple(BLOCKS_A),
    evaluations=10,
    seed=0,
    seeds=1,
)
ROW_B = replace(ROW_A, fid=29.8, standard_error=0.4, influences=tuple(BLOCKS_B))
CRASH = {"fid": None, "standard_error": None, "failure": "NaN"}


def save_rows(path, rows):
    records = []
    for row in rows:
        influences = f"[{' '.join(map(str, row.influences))}]" if row.influences else ""
        records.append(asdict(row) | {"influences": influences})
    write_table(path, records)
    return path


@pytest.fixture
def run_compare(cli, tmp_path):
    """Save each list of rows as a table. Return the exit status, the JSON and the plain output."""

    def run(*tables):
        paths = [save_rows(tmp_path / f"{index}.csv", rows) for index, rows in enumerate(tables)]
        outcome, text_outcome = cli("compare", *paths, "--json"), cli("compare", *paths)
        assert outcome.status == text_outcome.status and not outcome.err
        return (
            outcome.status,
            json.loads(outcome.out, parse_constant=pytest.fail),
            text_outcome.out,
        )

    return run


def test_paired_interval_matches_scipy_t_interval(run_compare):
    status, (entry,), text = run_compare([ROW_A], [ROW_B])
    expected = stats.ttest_rel(BLOCKS_B, BLOCKS_A).confidence_interval(0.9)
    margin = (expected.high - expected.low) / 2
    assert [entry[key] for key in ("difference", "low", "high")] == pytest.approx(
        [-0.2, -0.2 - margin, -0.2 + margin]
    )
    assert (status, entry["outcome"], entry["paired"], entry["notes"]) == (0, "better", True, [])
    assert f"{-0.2 - margin:+.2f} to {-0.2 + margin:+.2f}" in text and "1 better" in text
    assert run_compare([ROW_B], [ROW_A])[1][0]["outcome"] == "worse"


@pytest.mark.parametrize("fid", [30.0, 30.0 + 1e-9])
def test_equal_samples_tie(run_compare, fid):
    _, (entry,), _ = run_compare([ROW_A], [replace(ROW_A, fid=fid)])
    assert (entry["difference"], entry["outcome"]) == (0, "tie")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"seed": 1}, "the seeds differ (0 and 1)"),
        ({"seed": None}, "one seed is not recorded"),
        ({"reference_sha256": "2" * 64}, "the references have different hashes"),
        ({"seeds": 3}, "the numbers of seeds differ (1 and 3)"),
        ({"sample_source": "mine.npz"}, "mine.npz was not sampled here"),
        ({"influences": None}, "influences"),
        ({"influences": (np.nan,) * 32}, "influences"),
    ],
)
def test_cells_without_shared_noise_are_not_paired(run_compare, overrides, cause):
    _, (entry,), text = run_compare([ROW_A], [replace(ROW_B, **overrides)])
    assert entry["standard_error"] == pytest.approx(0.5)
    assert entry["high"] == pytest.approx(-0.2 + 1.645 * 0.5, abs=1e-3)
    assert (entry["outcome"], entry["paired"]) == ("tie", False)
    assert cause in entry["notes"][0] and f"not paired: {entry['notes'][0][12:]}" in text


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"n": 4096}, "the sample counts differ (2,048 and 4,096)"),
        ({"reference_sha256": "2" * 64, "reference": "other"}, "(SHA-256 111111111111 and 2222"),
        ({"reference_sha256": None, "reference": "test"}, "(training set and test set)"),
        ({"reference_sha256": None, "reference": "mine.npz"}, "(training set and mine.npz)"),
        ({"metric": "pixel Fréchet distance"}, "the metrics differ"),
        ({"inception": "other", "inception_sha256": "b" * 64}, "the Inception networks differ"),
        ({"inception": "torchvision", "inception_sha256": None}, "and torchvision)"),
        ({"fid": None, "failure": "[red]out of memory"}, "B crashed: [red]out of memory"),
        ({"fid": np.nan}, "B has no finite value"),
    ],
)
def test_incomparable_cells_have_no_difference(run_compare, overrides, cause):
    status, (entry,), text = run_compare([ROW_A], [replace(ROW_B, **overrides)])
    assert (status, entry["outcome"], entry["difference"]) == (3, "not comparable", None)
    assert cause in entry["notes"][0] and cause in text


def test_other_metric_is_not_ranked():
    comparison = compare_cells(replace(ROW_A, metric="IS"), replace(ROW_B, metric="IS"))
    assert comparison.outcome == "not comparable"


def test_two_files_of_the_2015_inception_are_comparable():
    assert compare_cells(ROW_A, replace(ROW_B, inception_sha256="b" * 64)).outcome == "better"


@pytest.mark.parametrize(
    "overrides",
    [
        {"reference": "other"},
        {"reference": "unverified"},
        {"reference": None},
        {"dataset": "celeba"},
        {"metric": "pixel Fréchet distance"},
    ],
)
def test_different_hashes_are_rejected_unless_features_identified_the_reference(overrides):
    a, b = replace(ROW_A, **overrides), replace(ROW_B, reference_sha256="2" * 64, **overrides)
    assert compare_cells(a, b).notes[0].startswith("the references differ")


def test_different_spacing_and_nfe_are_noted(run_compare):
    a, b = replace(ROW_A, spacing="linear"), replace(ROW_B, spacing="[0 5 5]", evaluations=2)
    _, (entry,), text = run_compare([a], [b])
    notes = ["the spacings differ (linear and [0 5 5])", "the NFEs differ (10 and 2)"]
    assert entry["notes"] == notes and all(note in text for note in notes)


def test_narrow_interval_is_printed_with_enough_decimals(run_compare):
    b = replace(ROW_B, fid=30.004, influences=tuple(BLOCKS_A + 0.004 * BLOCK_NOISE))
    assert "+0.004  +0.003 to +0.005  worse" in run_compare([ROW_A], [b])[2]


def test_options_apply_only_to_the_table_that_lacks_them(cli, tmp_path):
    (path := tmp_path / "paper.md").write_text("| Method | 10 |\n|---|---|\n| DDIM | 13.36 |")
    options = ["--dataset", "cifar10", "--n", 50_000, "--json"]
    entry = json.loads(cli("compare", RESULTS / "cifar10-hub", path, *options).out)[0]
    assert (entry["n_a"], entry["n_b"]) == (2048, 50_000)
    # A's estimate is 22.82. B has no standard error, so the note has no interval.
    assert entry["notes"][0].endswith("at 50,000 samples is -9.46")


def test_cells_of_one_side_follow_the_shared_cells(run_compare):
    rows_a, rows_b = [replace(ROW_A, steps=5), ROW_A], [ROW_B, replace(ROW_B, eta="hat")]
    status, entries, text = run_compare(rows_a, rows_b)
    assert status == 0 and "missing from B (η = 0.0, S = 5)" in text
    assert [(entry["eta"], entry["steps"], entry["notes"]) for entry in entries] == [
        (0, 10, []),
        (0, 5, ["missing from B"]),
        ("hat", 10, ["missing from A"]),
    ]


def test_cell_that_is_missing_from_several_models_is_listed_once(run_compare):
    rows_b = [replace(ROW_B, model=label) for label in ("int8", "int4")]
    text = run_compare([replace(ROW_A, steps=5), ROW_A], rows_b)[2]
    assert "missing from B (η = 0.0, S = 5)" in text


def test_table_without_standard_errors_has_no_outcome(cli, tmp_path):
    (tmp_path / "a.csv").write_text("eta,steps,fid\n0,10,13.5")
    (tmp_path / "b.csv").write_text("sampler;S;FID;GPU\nDDIM;10;12,5;A100")
    options = ["--dataset", "cifar10", "--n", "50000", "--json"]
    outcome = cli("compare", tmp_path / "a.csv", *options, tmp_path / "b.csv")
    (entry,) = json.loads(outcome.out)
    assert (entry["difference"], entry["low"], entry["outcome"]) == (-1, None, "undecided")
    assert "A has no standard error" in entry["notes"] and "Ignored columns: GPU" in outcome.err
    assert sum("assumed to be equal" in note for note in entry["notes"]) == 2


def test_models_are_matched_with_the_baseline_or_by_label(run_compare):
    rows = [
        replace(ROW_B, model=label, fid=fid)
        for label, fid in [("baseline", 30), ("int8", 31), ("+EMA", 27)]
    ]

    def list_pairs(*tables):
        entries = run_compare(*tables)[1]
        return [(entry["model_a"], entry["model_b"], entry["difference"]) for entry in entries]

    assert list_pairs(rows) == [("baseline", "int8", 1), ("baseline", "+EMA", -3)]
    assert list_pairs(rows[::-1]) == list_pairs(rows)[::-1]
    assert list_pairs([ROW_A], rows[1:]) == [(None, "int8", 1), (None, "+EMA", -3)]
    assert list_pairs(rows[:2], rows[1:]) == [
        ("int8", "int8", 0),
        ("baseline", None, None),
        (None, "+EMA", None),
    ]


def test_invalid_arguments_are_rejected(cli, tmp_path):
    hub_run = RESULTS / "cifar10-hub"
    assert cli("compare", hub_run).is_input_error("pass a second run or table")
    assert cli("compare", hub_run, tmp_path).is_input_error("table.csv")
    assert cli("compare", hub_run, "--jsno").is_input_error("unrecognized arguments")


def test_tables_of_earlier_releases_are_compared(cli):
    def get_first_entry(name):
        return json.loads(cli("compare", RESULTS / "cifar10-hub", RESULTS / name, "--json").out)[0]

    entry = get_first_entry("cifar10-finetune-cpu")
    assert [entry["difference"], entry["standard_error"]] == pytest.approx([-3.13, 0.54], abs=0.005)
    assert (entry["outcome"], entry["paired"]) == ("better", True)
    entry = get_first_entry("cifar10-extras")  # its reference is images, and A's is statistics
    assert (entry["outcome"], entry["paired"]) == ("tie", False)
    assert "assumed to be equal, because both are the training set" in entry["notes"][1]
    entry = get_first_entry("cifar10-large")  # its estimate is 22.93, and A's is 22.82
    assert entry["difference"] is None and "at 50,000 samples is +0.11" in entry["notes"][0]


def test_sampler_is_compared_with_its_models_ddim_at_the_nearest_nfe():
    ddim_rows = [replace(ROW_A, steps=s, evaluations=s, fid=300 / s) for s in (10, 20, 50)]
    heun = replace(ROW_B, eta="Heun", evaluations=19, fid=16)
    (line,) = compare_with_ddim([*ddim_rows, heun])
    assert line.startswith("Heun at NFE 19 is worse than DDIM at NFE 20 (+1, 90% interval +0.9")
    assert "DDIM at NFE 20" in compare_with_ddim([*ddim_rows, replace(heun, evaluations=15)])[0]
    external = replace(heun, evaluations=None, sample_source="heun.npz")
    (line,) = compare_with_ddim([*ddim_rows, external])
    assert "S = 10 with unknown NFE is better than DDIM at NFE 10" in line and "not paired" in line
    rows = [replace(row, model="baseline") for row in [*ddim_rows, heun]]
    rows += [replace(row, model="int8") for row in [ddim_rows[0], heun]]
    assert [
        line.partition(" (")[0] for line in compare_with_ddim([*rows, replace(heun, model="x")])
    ] == [
        "baseline: Heun at NFE 19 is worse than DDIM at NFE 20",
        "int8: Heun at NFE 19 is better than DDIM at NFE 10",
        "x: Heun at NFE 19 has no DDIM",
    ]


def test_unlabelled_external_samples_are_compared_with_the_baselines_ddim():
    external = replace(ROW_B, eta="ours", sample_source="ours.npz")
    rows = [replace(ROW_A, model="baseline"), replace(ROW_A, model="int8", fid=50), external]
    (line,) = compare_with_ddim(rows)
    assert line.startswith("baseline: ours at NFE 10 ties with DDIM at NFE 10 (-0.2,")
    assert len(compare_with_baseline(rows)) == len(compare_models(rows)) == 1


def test_sampler_is_compared_with_sampled_ddim_before_external_ddim():
    external = replace(ROW_A, steps=20, evaluations=None, sample_source="other-model.npz")
    heun = replace(ROW_B, eta="Heun", evaluations=19)
    assert "DDIM at NFE 10" in compare_with_ddim([ROW_A, external, heun])[0]
    assert "DDIM at S = 20 with unknown NFE" in compare_with_ddim([external, heun])[0]


def test_baseline_comparison_has_one_line_per_cell_with_standard_errors():
    assert compare_with_baseline([ROW_A, replace(ROW_A, steps=20)]) == []
    rows = [replace(ROW_A, model="baseline", steps=steps) for steps in (10, 20, 50)]
    rows += [replace(ROW_B, model="int8"), replace(ROW_B, model="int8", steps=20, **CRASH)]
    rows.append(replace(ROW_B, model="int8", steps=50, standard_error=None))
    (better,) = compare_with_baseline(rows)
    assert better.startswith("int8 at η = 0.0, S = 10 is better than baseline (-0.2, 90% interval")


@pytest.mark.parametrize("is_paired", [True, False])
def test_interval_covers_the_true_difference_of_gaussian_features(is_paired):
    n, dimensions, trial_count = 512, 4, 500
    reference, rng = Statistics(np.zeros(dimensions), np.eye(dimensions)), np.random.default_rng(0)

    def score_features(features, seed):
        score = measure_distance(features.__getitem__, n, reference, "pixels")
        columns = {key: score[key] for key in ("n", "fid", "standard_error")}
        return replace(ROW_A, **columns, influences=tuple(score["influences"]), seed=seed)

    # From N(m, s² I) to N(0, I), the Fréchet distance is m² + (s − 1)² per dimension.
    expected = dimensions * (0.6**2 + 0.2**2 - 0.5**2 - 0.3**2)
    covered_count = 0
    for _ in range(trial_count):
        noise_a, other_noise = rng.normal(size=(2, n, dimensions))
        noise_b = 0.96 * noise_a + 0.28 * other_noise if is_paired else other_noise
        row_a = score_features(0.5 + 0.7 * noise_a, 0)
        row_b = score_features(0.6 + 0.8 * noise_b, 0 if is_paired else 1)
        difference = compare_cells(row_a, row_b).difference
        assert difference.is_paired == is_paired
        covered_count += difference.interval[0] <= expected <= difference.interval[1]
    assert 0.86 <= covered_count / trial_count <= 0.94  # 3 σ of 500 trials

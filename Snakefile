# data ─┬─ reference ─┬─ (external) ───────────────────┐
#       └─ train ─┬─ (screen) ─ sample ─ features ─── fid ─ table ─┬─ report ─ check
#          load ──┴─ (table2) ─────────────────────────────────────┘
#
# repro/workflow/planning/graph.py lists the jobs and the files of each named input. The wildcard
# `job` is the data set and a cache key. Stage NAME is the module repro/workflow/stages/NAME.py.
from repro.workflow.execution.declarations import Declarations

ddim = Declarations(workflow, config)
WORK = ddim.work  # results/NAME/work
TABLE, REPORT = ddim.get_job_name("table"), ddim.get_job_name("report")
RUN_STAGE = '"$DDIM_REPRO_PYTHON" -P -m repro.workflow.execution.job'
MESSAGE = "rule {rule}: {params.description}\n    input: {input}\n    output: {output}\n    log: {log}"

if ddim.working_directory:  # set by the launcher and by dry runs, and never in a module

    workdir: ddim.working_directory


wildcard_constraints:
    job=ddim.get_job_constraint(),


onstart:
    ddim.handle_start()


onerror:
    ddim.handle_error()


rule all:
    """Make all results, and fail if a cell failed."""
    input:
        ddim.list_target_outputs(),
        WORK / f"checked/{REPORT}.json",
        ddim.list_report_items,
    localrule: True


rule results:
    """Make all results, without the check."""
    input:
        ddim.list_target_outputs(),
        ddim.list_report_items,
    localrule: True


rule models:
    """Train or load the models."""
    input: ddim.list_group_outputs("models")
    localrule: True


rule samples:
    """Generate the samples of all cells."""
    input: ddim.list_group_outputs("samples")
    localrule: True


rule tables:
    """Write table.csv, and table2.csv if it is enabled."""
    input: ddim.list_group_outputs("tables")
    localrule: True


rule data:
    """Convert a data set's images to one .npz file."""
    output: WORK / "images/{job}.npz"
    log: WORK / "logs/data/{job}.log"
    params: description=ddim.describe_job("data")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("data")
    priority: 9
    localrule: True
    shell: f"{RUN_STAGE} data {{wildcards.job:q}} 2> {{log:q}}"


rule download:
    """Download the test images of Table 2."""
    output: WORK / "downloaded/{job}.json"
    log: WORK / "logs/download/{job}.log"
    params: description=ddim.describe_job("download")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("download")
    priority: 9
    localrule: True
    shell: f"{RUN_STAGE} download {{wildcards.job:q}} 2> {{log:q}}"


rule load:
    """Copy an existing model into the run."""
    output: WORK / "loaded/{job}/provenance.json"
    log: WORK / "logs/load/{job}.log"
    params: description=ddim.describe_job("load")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("load")
    priority: 9
    localrule: True
    shell: f"{RUN_STAGE} load {{wildcards.job:q}} 2> {{log:q}}"


rule inception:
    """Fetch and validate the Inception weights."""
    output: WORK / "inception/{job}.json"
    log: WORK / "logs/inception/{job}.log"
    params: description=ddim.describe_job("inception")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("inception")
    resources: workers=ddim.get_workers("inception")
    priority: 9
    localrule: True
    shell: f"{RUN_STAGE} inception {{wildcards.job:q}} 2> {{log:q}}"


rule reference:
    """Compute the reference statistics."""
    input:
        images=ddim.get_input("reference", "images"),
        inception=ddim.get_input("reference", "inception"),
    output: WORK / "references/{job}.json"
    log: WORK / "logs/reference/{job}.log"
    params: description=ddim.describe_job("reference")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("reference")
    resources: workers=ddim.get_workers("reference")
    priority: 8
    shell: f"{RUN_STAGE} reference {{wildcards.job:q}} 2> {{log:q}}"


rule train:
    """Train a model."""
    input:
        images=ddim.get_input("train", "images"),
        initial_model=ddim.get_input("train", "initial_model"),
        reference=ddim.get_input("train", "reference"),
        preflight=ddim.get_input("train", "preflight"),
    output: WORK / "trained/{job}/provenance.json"
    log: WORK / "logs/train/{job}.log"
    params: description=ddim.describe_job("train")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("train")
    resources: workers=ddim.get_workers("train")
    shell: f"{RUN_STAGE} train {{wildcards.job:q}} 2> {{log:q}}"


rule screen:
    """Score cells at growing sample counts, and stop those that fail."""
    input:
        model=ddim.get_input("screen", "model"),
        reference=ddim.get_input("screen", "reference"),
        inception=ddim.get_input("screen", "inception"),
        preflight=ddim.get_input("screen", "preflight"),
    output: WORK / "screened/{job}.json"
    log: WORK / "logs/screen/{job}.log"
    params: description=ddim.describe_job("screen")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("screen")
    resources: workers=ddim.get_workers("screen")
    priority: ddim.get_priority("screen", 4)
    shell: f"{RUN_STAGE} screen {{wildcards.job:q}} 2> {{log:q}}"


rule sample:
    """Generate one index range of the samples of some cells."""
    input:
        model=ddim.get_input("sample", "model"),
        screening=ddim.get_input("sample", "screening"),
        preflight=ddim.get_input("sample", "preflight"),
    output: WORK / "sampled/{job}.json"
    log: WORK / "logs/sample/{job}.log"
    params: description=ddim.describe_job("sample")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("sample")
    resources: workers=ddim.get_workers("sample")
    priority: ddim.get_priority("sample", 1)
    shell: f"{RUN_STAGE} sample {{wildcards.job:q}} 2> {{log:q}}"


rule features:
    """Extract the features of those samples."""
    input:
        samples=ddim.get_input("features", "samples"),
        model=ddim.get_input("features", "model"),
        screening=ddim.get_input("features", "screening"),
        inception=ddim.get_input("features", "inception"),
    output: WORK / "extracted/{job}.json"
    log: WORK / "logs/features/{job}.log"
    params: description=ddim.describe_job("features")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("features")
    resources: workers=ddim.get_workers("features")
    priority: 2
    shell: f"{RUN_STAGE} features {{wildcards.job:q}} 2> {{log:q}}"


rule fid:
    """Score cells against the reference statistics."""
    input:
        features=ddim.get_input("fid", "features"),
        reference=ddim.get_input("fid", "reference"),
        model=ddim.get_input("fid", "model"),
        screening=ddim.get_input("fid", "screening"),
    output: WORK / "scores/{job}.json"
    log: WORK / "logs/fid/{job}.log"
    params: description=ddim.describe_job("fid")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("fid")
    priority: 3
    shell: f"{RUN_STAGE} fid {{wildcards.job:q}} 2> {{log:q}}"


rule external:
    """Score samples that were generated elsewhere."""
    input:
        reference=ddim.get_input("external", "reference"),
        inception=ddim.get_input("external", "inception"),
    output: WORK / "external/{job}.json"
    log: WORK / "logs/external/{job}.log"
    params: description=ddim.describe_job("external")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("external")
    resources: workers=ddim.get_workers("external")
    priority: 3
    shell: f"{RUN_STAGE} external {{wildcards.job:q}} 2> {{log:q}}"


rule table2:
    """Measure the reconstruction errors of Table 2."""
    input:
        model=ddim.get_input("table2", "model"),
        images=ddim.get_input("table2", "images"),
        preflight=ddim.get_input("table2", "preflight"),
    output: WORK / "reconstructed/{job}.json"
    log: WORK / "logs/table2/{job}.log"
    params: description=ddim.describe_job("table2")
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("table2")
    resources: workers=ddim.get_workers("table2")
    shell: f"{RUN_STAGE} table2 {{wildcards.job:q}} 2> {{log:q}}"


rule table:
    """Write table.csv and run.json."""
    input:
        scores=ddim.get_input("table", "scores"),
        inception=ddim.get_input("table", "inception"),
    output:
        record=WORK / f"tables/{TABLE}.json",
        table=ddim.declare_result_file("table.csv"),
    log: WORK / f"logs/table/{TABLE}.log"
    params: description=ddim.describe_job("table"), job=TABLE
    message: MESSAGE
    conda: ddim.get_environment
    localrule: True
    shell: f"{RUN_STAGE} table {{params.job:q}} 2> {{log:q}}"


rule report:
    """Write the figures, report.html and the exported tables."""
    input:
        tables=ddim.get_input("report", "tables"),
    output:
        record=WORK / f"reports/{REPORT}.json",
        report=ddim.declare_result_file("report.html"),
    log: WORK / f"logs/report/{REPORT}.log"
    params: description=ddim.describe_job("report"), job=REPORT
    message: MESSAGE
    conda: ddim.get_environment
    threads: ddim.get_threads("report")
    resources: workers=ddim.get_workers("report")
    shell: f"{RUN_STAGE} report {{params.job:q}} 2> {{log:q}}"


rule check:
    """Fail if a cell failed. This is a separate rule, because a failed job loses its outputs."""
    input:
        report=ddim.get_input("check", "report"),
    output: WORK / f"checked/{REPORT}.json"
    log: WORK / f"logs/check/{REPORT}.log"
    params: description=ddim.describe_job("check"), job=REPORT
    message: MESSAGE
    conda: ddim.get_environment
    localrule: True
    shell: f"{RUN_STAGE} check {{params.job:q}} 2> {{log:q}}"

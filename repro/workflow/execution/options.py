"""Parses Snakemake's command line, which follows the `--` of `ddim-repro run`."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from repro.core.errors import InputError
from repro.storage.files import make_absolute

PROFILES = Path(__file__).parents[1] / "profiles"
# With one of these options, Snakemake runs no job.
_INSPECTION_OPTIONS = (
    *("dag", "rulegraph", "filegraph", "d3dag", "lint", "summary", "detailed_summary", "unlock"),
    *("list_rules", "list_target_rules", "list_changes", "list_input_changes"),
    *("list_params_changes", "list_untracked", "list_conda_envs", "cleanup_metadata"),
    *("containerize", "print_compilation"),
)
# With one of these options, a forced job may not run, so its results must not be discarded.
_JOB_SKIPPING_OPTIONS = (
    *("touch", "omit_from", "allowed_rules", "batch", "conda_create_envs_only"),
    *("delete_temp_output", "cleanup_shadow", "conda_cleanup_envs"),
)


class Options(NamedTuple):
    arguments: Sequence[str] = ()
    is_dry_run: bool = False
    is_inspection: bool = False
    is_export: bool = False  # Snakemake only reads the results, for a report or an archive
    deletes_outputs: bool = False
    on_cluster: bool = False
    needs_cores: bool = True
    targets: Sequence[str] = ()
    until_names: Sequence[str] = ()
    forced_names: Sequence[str] = ()
    forces_targets: bool = False
    forces_all: bool = False
    job_skipping_options: Sequence[str] = ()


def read_options(arguments: Sequence[str]) -> Options:
    """Validate the options of `ddim-repro run`, and adapt their paths to its `work/` directory."""
    if not arguments and "SNAKEMAKE_PROFILE" not in os.environ:
        return Options()
    resolvers = {
        "--profile": _resolve_profile,
        "--workflow-profile": _resolve_profile,
        "--report": make_absolute,
    }
    resolved: list[str] = []
    for argument in arguments:
        option, separator, value = argument.partition("=")
        if separator and option in resolvers:
            resolved += [option, str(resolvers[option](value))]
        elif resolved and resolved[-1] in resolvers and not argument.startswith("-"):
            resolved.append(str(resolvers[resolved[-1]](argument)))
        else:
            resolved.append(argument)
    parsed, unknown = _parse_arguments(resolved)
    if unknown:
        raise InputError(f"Snakemake has no option {unknown[0]}")
    if parsed.config or parsed.configfile or parsed.directory:
        raise InputError("pass config files, --set and --out to `run` itself, before the `--`")
    if parsed.report and not Path(parsed.report).is_absolute():
        raise InputError("--report requires a file name, such as --report workflow.html")
    return _create_options(resolved, parsed)


def parse_options(arguments: Sequence[str]) -> Options:
    """Parse the command line of the running Snakemake process."""
    return _create_options(arguments, _parse_arguments(arguments)[0])


def _create_options(arguments: Sequence[str], parsed: Namespace) -> Options:
    on_cluster = parsed.executor not in (None, "local", "dryrun", "touch")
    skipping_options = [name for name in _JOB_SKIPPING_OPTIONS if getattr(parsed, name, None)]
    if parsed.executor == "touch":
        skipping_options.append("executor touch")
    has_report = parsed.report or parsed.reporter
    return Options(
        arguments,
        is_dry_run=bool(parsed.dryrun or parsed.executor == "dryrun"),
        is_inspection=any(getattr(parsed, name, None) for name in _INSPECTION_OPTIONS),
        is_export=bool(parsed.archive or (has_report and not parsed.report_after_run)),
        deletes_outputs=parsed.delete_all_output,
        on_cluster=on_cluster,
        needs_cores=not (on_cluster or parsed.cores or parsed.jobs),
        targets=[*parsed.targets],
        until_names=[*(parsed.until or ())],
        forced_names=[*(parsed.forcerun or ())],
        forces_targets=parsed.force,
        forces_all=parsed.forceall,
        job_skipping_options=[f"--{name.replace('_', '-')}" for name in skipping_options],
    )


def _parse_arguments(arguments: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Parse as Snakemake does, with profiles. Also return the unknown arguments."""
    from snakemake.cli import get_argument_parser, get_profile_dir

    known, _ = get_argument_parser().parse_known_args(list(arguments))
    profiles = [name for name in known.profile or [] if name != "none"]
    if missing_profiles := [profile for profile in profiles if not get_profile_dir(profile)]:
        raise InputError(f"there is no Snakemake profile {missing_profiles[0]}")
    if known.workflow_profile and get_profile_dir(str(known.workflow_profile)):
        profiles.append(str(known.workflow_profile))
    parsed, unknown = get_argument_parser(profiles).parse_known_args(list(arguments))
    return parsed, unknown


def _resolve_profile(name: str) -> str:
    """Return the absolute path of a profile directory or of a bundled profile, or else `name`."""
    from snakemake.cli import get_profile_dir

    candidates = (str(path) for path in (make_absolute(name), PROFILES / name) if path.exists())
    return next(filter(get_profile_dir, candidates), name)

"""Parse the values that a table's caption, heading or title states for all of its cells."""

import re

from repro.core.types import normalize_dataset_name
from repro.verification.columns import assign_roles
from repro.verification.records import Entry

PROTOCOL_PREFIX = "Protocol: "  # begins the sentence in which an exported table states its protocol
DATASET_NAME_PATTERN = re.compile(
    r"\b(?:cifar[-_ ]?10|celeb[-_]?a)(?:[-_ ]?\(?(?:32|64)(?: ?[x×] ?(?:32|64))?\)?)?"
    r"(?![^\W_]|[-_ ]?hq|[-_ ]?\(?\d{3}\b)",
    re.IGNORECASE,
)
_MAX_CAPTION_LENGTH = 2000
_EXPORTED_HEADING = re.compile(
    r"(?P<dataset>.+?)(?: \((?P<model>.+)\))?: (?P<metric>FID|pixel Fréchet distance)"
    r" of [\d,]+(?: or [\d,]+)* sampl"
)
_OTHER_METRIC = re.compile(
    r"\b(KID|IS|sFID|MSE|LPIPS|(?i:inception score|recall|seconds|sampling time|reconstruction))\b"
)
_SAMPLE_COUNT = re.compile(
    r"(?<![\d.])(?<!\d[, ])(\d{1,3}(?:[,. ]\d{3})+|\d+k?) (?:generated )?samples"
    r"|fid[-_@ ]?(\d+k)\b",
    re.IGNORECASE,
)


def parse_caption(caption: str, footer: str, is_export: bool) -> list[Entry]:
    """Return the data set, sample count, metric and protocol that the text states unambiguously."""
    caption = caption[:_MAX_CAPTION_LENGTH]
    entries = []
    if is_export and (heading := _EXPORTED_HEADING.match(caption)):
        entries += [Entry(role, role, text) for role, text in heading.groupdict().items() if text]
        count_text = caption[heading.start("metric") :].partition("samples")[0] + "samples"
    else:
        dataset_names = {
            normalize_dataset_name(name) for name in DATASET_NAME_PATTERN.findall(caption)
        }
        if len(dataset_names) == 1:
            entries.append(Entry("dataset", "dataset", dataset_names.pop()))
        count_text = caption
    entries += parse_sample_count(count_text)
    protocol_match = re.search(
        rf"{PROTOCOL_PREFIX}(.+?)\.?(?:(?<=\.) |$)",
        f"{footer[:_MAX_CAPTION_LENGTH]}\n{caption}",
        re.M,
    )
    for setting in protocol_match[1].split("; ") if protocol_match else []:
        name, _, value = setting.partition(" = ")
        entries.append(Entry(assign_roles([name])[0] or "setting", name, value or name))
    return entries


def parse_other_metric(caption: str) -> list[Entry]:
    """Return the entry for the quantity that `caption` names, unless it also names FID."""
    match = _OTHER_METRIC.search(caption)
    is_fid = re.search(r"\bFID|fr[ée]chet", caption, re.IGNORECASE)
    return [Entry("metric", "metric", match[0])] if match and not is_fid else []


def parse_sample_count(text: str) -> list[Entry]:
    """Return the entry for `50,000 samples` or `FID-50k`, if `text` has exactly one count."""
    counts = {re.sub(r"[,. ]", "", "".join(groups)) for groups in _SAMPLE_COUNT.findall(text)}
    return [Entry("n", "n", counts.pop())] if len(counts) == 1 else []

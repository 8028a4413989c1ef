"""Property tests: equivalent serializations of a config or a table parse to the same values."""

import io
import json
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from repro.config.loader import load_config
from repro.config.schema import Config
from repro.core.errors import InputError
from repro.verification.layouts import REQUIRED_ROLES
from repro.verification.reader import read_table

etas = st.sampled_from([0.0, 0.2, 0.5, 1.0, "hat"])
settings = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**32 - 1)},
    optional={
        "grid.eta": st.lists(etas, min_size=1, unique=True),
        "grid.steps": st.lists(st.integers(1, 1000), min_size=1, max_size=5, unique=True),
        "sampling.n": st.integers(2, 10**6),
        "sampling.screen": st.booleans(),
        "training.learning_rate": st.sampled_from([2e-4, 1e-5, 3e-07, 0.5]),
        "scoring.tolerance": st.none() | st.floats(0.001, 0.9),
        "datasets.cifar10.images": st.text("ab $'\"#=~é:", min_size=1),
    },
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
KEYS = [*Config.model_fields, "datasets.cifar10.network.channels", "datasets.x.images"]
KEYS += [
    f"{section}.{key}"
    for section in ("grid", "sampling", "table2")
    for key in load_config().model_dump()[section]
]
cells = st.dictionaries(
    st.tuples(st.sampled_from(["cifar10", "celeba"]), etas, st.integers(1, 1000)),
    st.tuples(
        st.integers(2, 10**6), st.integers(1, 50_000).map(lambda hundredths: hundredths / 100)
    ),
    min_size=1,
    max_size=6,
)
line_endings, encodings = (
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)


def parse_bytes(reader, content):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "paper")).write_bytes(content)
        return reader(path)


@given(settings, st.booleans(), line_endings, encodings)
def test_yaml_file_and_set_options_give_the_same_config(
    overrides, use_flow_style, line_ending, encoding
):
    nested, yaml, text = {}, YAML(typ="safe"), io.StringIO()
    for key, value in overrides.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    yaml.default_flow_style = use_flow_style
    yaml.dump(nested, text)
    content = text.getvalue().replace("\n", line_ending).encode(encoding)
    config = parse_bytes(lambda path: load_config([str(path)]), content)
    assert config == load_config(
        [], [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    )
    assert config.seed == overrides["seed"] and config.sampling.n == overrides.get(
        "sampling.n", 50_000
    )


@given(st.sampled_from(KEYS), json_values)
def test_config_value_is_rejected_or_round_trips_through_json(key, value):
    with suppress(InputError):
        config = load_config([], [f"{key}={json.dumps(value)}"])
        assert Config.model_validate_json(config.model_dump_json()) == config


@given(cells, st.permutations(REQUIRED_ROLES), st.sampled_from(",;\t|"), st.data())
def test_table_round_trips_through_any_csv_dialect(table, columns, delimiter, data):
    decimal_separator = "." if delimiter == "," else data.draw(st.sampled_from(".,"))
    convert_case, is_quoted = (
        data.draw(st.sampled_from([str.upper, str.title, str])),
        data.draw(st.booleans()),
    )
    lines = [*data.draw(st.sampled_from([[], ["My results, run 2", ""]]))]
    rows = [dict(zip(REQUIRED_ROLES, (*key, *value), strict=True)) for key, value in table.items()]
    for row in [dict(zip(columns, columns, strict=True)), *rows]:
        texts = (convert_case(str(row[name]).replace(".", decimal_separator)) for name in columns)
        lines += [delimiter.join(f'"{text}"' if is_quoted else text for text in texts)]
        lines += [delimiter * 4] if data.draw(st.booleans()) else []
    parsed_rows = parse_bytes(
        read_table, data.draw(line_endings).join(lines).encode(data.draw(encodings))
    )
    assert {(row.dataset, row.eta, row.steps): (row.n, row.fid) for row in parsed_rows} == table


@given(st.lists(st.text('0123456789.,e-%kn "', max_size=5), min_size=4, max_size=4))
def test_row_is_rejected_or_has_valid_values(texts):
    with suppress(InputError):
        (row,) = parse_bytes(
            read_table, f"{';'.join(REQUIRED_ROLES)}\nx;{';'.join(texts)}".encode()
        )
        assert row.steps >= 1 and row.n >= 1 and row.eta >= 0 and not (row.fid or 0) < 0

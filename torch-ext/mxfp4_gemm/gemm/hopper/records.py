"""The records that the Hopper kernel's parts pass to each other. Their fields are run-time values."""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """Without `stack` and `output`, whose constants Triton would turn into run-time values here."""

    x: Any
    x_stride: Any  # in vectors of 16 bytes
    term_rows: Any  # from one term of x to the next
    sources: Any  # where x is gathered, its row for each row of the product
    x_row_scales: Any  # where x's pass leaves any
    w: Any
    w_scales: Any
    m: Any
    scratch: Any  # for `fixup.py`


class Ring(NamedTuple):
    """Shared memory, with a stage for each of several steps."""

    room: Any  # for x and the barriers
    w: Any
    scales: Any


class PipelineState(NamedTuple):
    """A place in the ring."""

    stage: Any
    phase: Any  # 0 or 1, changing with each lap


class Partition(NamedTuple):
    """The stream-K partition: see `segments.py`."""

    row_tiles: Any
    waves: Any
    stream_k_programs: Any  # the programs that have a run of the steps that are left after the waves
    length: Any  # of a run
    longer: Any  # how many runs have one step more. They are spread evenly


class Router(NamedTuple):
    """Its choices, as (tokens, top_k)."""

    ids: Any
    row_stride: Any
    column_stride: Any
    top_k: Any
    weights: Any
    weights_row_stride: Any
    weights_column_stride: Any


class Hits(NamedTuple):
    """See `hits.py`. It takes the place of `stack`."""

    words: Any
    starts: Any  # the hits in the words before each
    count: Any
    chosen: Any  # each pick's expert


class Segment(NamedTuple):
    matrix: Any
    first_m: Any
    height: Any  # the rows of x that exist
    skipped: Any  # the first of them, which belong to the tile before
    first_n: Any
    k: Any  # its first column
    steps: Any
    later: Any  # the steps of the pieces after this one: see `segments.piece`
    opens: Any  # whether it has its tile's first step
    closes: Any  # and its last

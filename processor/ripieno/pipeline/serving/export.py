"""Exports a current list for every user to a Parquet, CSV or JSON Lines file."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ripieno.errors import UserError
from ripieno.pipeline.planning.planner import PlanKey
from ripieno.pipeline.serving.list_builder import get_wall_clock_ms
from ripieno.pipeline.serving.responses import SCORE_DECIMALS, compute_list_id
from ripieno.pipeline.serving.service import RecommendationService
from ripieno.pipeline.serving.spreadsheets import escape_formulas
from ripieno.pipeline.serving.variant_plans import VariantPlans
from ripieno_common.files import atomic_write

SUFFIXES = (".parquet", ".csv", ".jsonl", ".ndjson")

_USERS_PER_BATCH = 4096

_worker_rankers: list["_BatchRanker"] = []
"""In a forked worker process, the ranker that it inherited."""


def check_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`. Raise `UserError` if it is not one of `SUFFIXES`."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise UserError(
            f"Cannot infer the format of {path}. Use one of the extensions {', '.join(SUFFIXES)}."
        )
    return suffix


def export_lists(
    service: RecommendationService,
    path: Path,
    placement: str | None,
    n: int | None,
    process_count: int = 1,
    on_progress: Callable[..., None] | None = None,
) -> int:
    """Write the list that `service` would return now for each user to `path`, and return the user count.

    Args:
        placement: The placement's name, or None for plain lists.
        n: The length of a list, or None for the default.
        process_count: The maximum number of processes that rank.
        on_progress: Called after each batch with the user counts `done` and `total`.
    """
    service.workspace.refresh()
    suffix, planner, catalog = check_suffix(path), service.workspace.get_planner(), service.model.metadata
    plan_key = PlanKey(placement=placement, variant=None, default_length=service.model.rules.list_length, n=n)
    variant_plans = VariantPlans(
        planner, None if placement is None else service.get_placement(placement), plan_key
    )
    for plan in variant_plans.plans.values():
        planner.check_attributes(plan)
    users = [row for row, name in enumerate(catalog.users.names) if name]
    # Sorting by the most recent item improves cache locality, which saves about 10% of the time.
    users.sort(key=service.model.stack.history.recent_items.last_items[:, 0].tolist().__getitem__)
    batches = [
        users[start : start + _USERS_PER_BATCH] for start in range(0, len(users) or 1, _USERS_PER_BATCH)
    ]
    item_ids = pl.Series(catalog.items.names)

    def iter_frames(list_batches: Iterable[_ListBatch]) -> Iterator[pl.DataFrame]:
        for batch_count, batch in enumerate(list_batches, 1):
            yield _build_frame(batch, item_ids)
            if on_progress:
                on_progress(done=min(batch_count * _USERS_PER_BATCH, len(users)), total=len(users))

    try:
        with (
            _map_batches(_BatchRanker(service, variant_plans), batches, process_count) as list_batches,
            atomic_write(path) as temporary_path,
        ):
            _write_frames(iter_frames(list_batches), temporary_path, suffix, variant_plans.max_length)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
    return len(users)


class _ListBatch(NamedTuple):
    items: np.ndarray
    scores: np.ndarray
    string_columns: dict[str, list[Any]]


class _BatchRanker:
    """Ranks a batch of user indices when it is called."""

    def __init__(self, service: RecommendationService, variant_plans: VariantPlans) -> None:
        self._service, self._variant_plans = service, variant_plans
        self._item_ids = np.array(service.model.metadata.items.names, object)

    def __call__(self, users: list[int]) -> _ListBatch:
        workspace, metadata, wall_clock_ms = (
            self._service.workspace,
            self._service.model.metadata,
            get_wall_clock_ms(),
        )
        stack, query, seq = workspace.stack, workspace.context.query, metadata.seq
        build_query, write_list = stack.history.build_serving_query, workspace.reranker.write_user_list
        names = [metadata.users.names[user] for user in users]
        plans = list(map(self._variant_plans.get_user_plan, names))
        shape = len(users), self._variant_plans.max_length
        items, scores = np.zeros(shape, np.uint32), np.zeros(shape, np.float32)
        for user, name, plan, item_row, score_row in zip(users, names, plans, items, scores, strict=True):
            gap_ms = build_query(query, user, metadata.watermark_ms)
            stack.members.before_read(user)
            write_list(
                gap_ms, plan.table_index, plan.compute_seed(name, seq), wall_clock_ms, item_row, score_row
            )
        rows = zip(
            names,
            self._item_ids[items].tolist(),
            np.count_nonzero(items, axis=1).tolist(),
            plans,
            strict=True,
        )
        list_ids = [
            compute_list_id(name, item_ids[:size], seq, plan.placement, plan.variant)
            for name, item_ids, size, plan in rows
        ]
        labels = {
            "placement": [plan.placement for plan in plans],
            "variant": [plan.variant for plan in plans],
        }
        return _ListBatch(items, scores, {"user": names, **labels, "list": list_ids})


@contextmanager
def _map_batches(
    ranker: _BatchRanker, batches: list[list[int]], process_count: int
) -> Iterator[Iterable[_ListBatch]]:
    """Yield the results of `ranker` on `batches`, in order, from at most `process_count` processes.

    Forked processes share the model's memory. They must not use Polars, whose threads a fork does not copy.
    """
    if min(process_count, len(batches)) < 2 or sys.platform != "linux":
        yield map(ranker, batches)
        return
    ranker(batches[0][:1])  # Load the kernels before forking.
    pool = ProcessPoolExecutor(
        min(process_count, len(batches)), get_context("fork"), _initialize_worker, (ranker,)
    )
    try:
        yield pool.map(_rank_in_worker, batches)
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(ranker: _BatchRanker) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _worker_rankers.append(ranker)


def _rank_in_worker(users: list[int]) -> _ListBatch:
    return _worker_rankers[0](users)


def _build_frame(batch: _ListBatch, item_ids: pl.Series) -> pl.DataFrame:
    lengths = pl.lit(pl.Series(np.count_nonzero(batch.items, axis=1)))

    def to_list_column(values: pl.Series) -> pl.Series:
        if values.is_empty():
            return values.cast(pl.List(values.dtype))
        return values.reshape(batch.items.shape).arr.to_list().list.head(lengths)

    frame = pl.DataFrame(batch.string_columns, dict.fromkeys(batch.string_columns, pl.String))
    scores = pl.Series(batch.scores.ravel().astype(float).round(SCORE_DECIMALS))
    frame = frame.with_columns(
        items=to_list_column(item_ids.gather(batch.items.ravel())), scores=to_list_column(scores)
    )
    return frame.select("user", "items", "scores", "placement", "variant", "list")


def _write_frames(frames: Iterator[pl.DataFrame], path: Path, suffix: str, max_length: int) -> None:
    """Write `frames` one at a time, so that memory does not grow with the user count."""
    if suffix == ".parquet":
        with TemporaryDirectory(dir=path.parent, prefix=".ripieno-") as directory:
            part_paths = []
            for index, frame in enumerate(frames):
                part_paths.append(Path(directory, f"{index}.parquet"))
                frame.write_parquet(part_paths[-1], compression="lz4")
            with path.open("wb") as file:
                pl.scan_parquet(part_paths, glob=False).sink_parquet(file)
        return
    with path.open("wb") as file:
        for index, frame in enumerate(frames):
            if suffix == ".csv":
                _to_wide_format(frame, max_length).write_csv(file, include_header=not index)
            else:
                frame.write_ndjson(file)


def _to_wide_format(frame: pl.DataFrame, max_length: int) -> pl.DataFrame:
    """Replace the list columns by `max_length` columns with one item each, for mail merges."""
    item_columns = {
        f"item_{position + 1}": pl.col("items").list.get(position, null_on_oob=True)
        for position in range(max_length)
    }
    return escape_formulas(frame.select("user", "placement", "variant", "list", **item_columns))

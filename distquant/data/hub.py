"""Rows of a data set on the Hugging Face Hub, streamed."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distquant.config import DataSource
from distquant.data.columns import Row
from distquant.data.retries import patient_hub
from distquant.data.tables import parquet_rows
from distquant.errors import UserError, first_line

PREFIX = "hf://datasets/"
NAMED = {
    "cnn_dailymail": "abisee/cnn_dailymail",
    "pileval": "mit-han-lab/pile-val-backup",
    "wikitext": "Salesforce/wikitext",
}
_DEFAULT_CONFIGS = {NAMED["cnn_dailymail"]: "3.0.0", NAMED["wikitext"]: "wikitext-2-raw-v1"}
_DATASETS_SETTINGS = {
    # Each load would otherwise be reported to a download counter.
    "HF_UPDATE_DOWNLOAD_COUNTS": False,
    # The dataset viewer is a second host, which mirrors lack and streaming does not need.
    "USE_PARQUET_EXPORT": False,
    # The default is 20 tries, each of which huggingface_hub retries as well.
    "STREAMING_READ_MAX_RETRIES": 2,
    "STREAMING_OPEN_MAX_RETRIES": 2,
}
_TIMEOUT = 10  # seconds for the hub's first answer
_USE_A_FILE = (
    "pass a local file with --data FILE (.jsonl, .json, .txt, .csv or .parquet; "
    'for example, lines of {"text": "..."} in a .jsonl)'
)


def short_name(data: str) -> str | None:
    """The repository that a short name stands for."""
    return NAMED.get(data.lower().replace("-", "_"))


def rows(
    source: DataSource, cache_dir: str | None, *, evaluating: bool
) -> Generator[Row, None, None]:
    repo = short_name(source.data) or source.data.removeprefix(PREFIX)
    with _quiet_datasets(cache_dir) as datasets, patient_hub(repo):
        _check_reachable(repo)
        try:
            config = source.data_config or _DEFAULT_CONFIGS.get(repo)
            builder = _builder(datasets, repo, config, cache_dir)
            names = [str(name) for name in builder.config.data_files]
            split = _split(names, source.split, evaluating, repo)
            yield from _split_rows(datasets, builder, split)
        except UserError:
            raise
        except Exception as error:  # The network and each file format have their own error types.
            raise _explained(error, repo) from error


@contextmanager
def _quiet_datasets(cache_dir: str | None) -> Iterator[Any]:
    """`datasets` without progress bars or side requests. Its settings are put back after."""
    import datasets
    from huggingface_hub import constants

    with ExitStack() as undo:
        for name, value in _DATASETS_SETTINGS.items():
            undo.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, value)
        if cache_dir:  # A data set's card is fetched without regard to the `cache_dir` argument.
            undo.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
            constants.HF_HUB_CACHE = cache_dir
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield datasets


def _check_reachable(repo: str) -> None:
    """Try to connect once, since `datasets` takes minutes to give up on the hub."""
    from huggingface_hub import HfApi, constants, errors

    try:
        HfApi().dataset_info(repo, timeout=_TIMEOUT, expand=["sha"])
    except UserError:
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _explained(error, repo) from error
    except Exception as error:
        raise UserError(
            f"Can't reach the data set {repo} at {constants.ENDPOINT} ({first_line(error)}). "
            f"Without the hub, {_USE_A_FILE}."
        ) from error


def _builder(datasets: Any, repo: str, config: str | None, cache_dir: str | None) -> Any:
    # Without the prefix, `datasets` would load a local folder or a builder of the same name.
    try:
        return datasets.load_dataset_builder(PREFIX + repo, config, cache_dir=cache_dir)
    except ValueError:
        names = datasets.get_dataset_config_names(PREFIX + repo)
        if config in names or (config is None and len(names) < 2):
            raise
    problem = f"no configuration `{config}`" if config else "several configurations"
    raise UserError(f"{repo} has {problem}. Pass --data-config with one of: {_listed(names)}.")


def _split_rows(datasets: Any, builder: Any, split: str) -> Iterator[Row]:
    from huggingface_hub import HfFileSystem

    urls = builder.config.data_files[split]
    parquet = builder.name == "parquet" and not builder.config.filters
    if parquet and all(url.startswith(PREFIX) for url in urls):
        for url in urls:
            # Arrow buffers each column itself, and a cache that the columns share would thrash.
            with HfFileSystem().open(url, "rb", cache_type="none") as stream:
                yield from parquet_rows(stream, url, stream.size)
        return
    table = builder.as_streaming_dataset(split)
    # Decoding pictures and sound needs more packages, so decode only a table with JSON columns,
    # whose strings would otherwise be taken for text.
    if table.features and not any(isinstance(f, datasets.Json) for f in table.features.values()):
        table = table.decode(False)
    yield from table


def _split(names: list[str], wanted: str | None, evaluating: bool, repo: str) -> str:
    preferred = [wanted] if wanted else ["test", "validation"] if evaluating else ["train"]
    by_spelling = {name.lower(): name for name in names} | {name: name for name in names}
    for name in preferred:
        if found := by_spelling.get(name) or by_spelling.get(name.lower()):
            return found
    if len(names) == 1 and not wanted and not evaluating:
        return names[0]
    raise UserError(
        f"{repo} has no split {' or '.join(f'`{name}`' for name in preferred)}. "
        f"Pass --split with one of: {_listed(names)}."
    )


def _listed(names: list[str], limit: int = 30) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _explained(error: BaseException, repo: str) -> UserError:
    from datasets.data_files import EmptyDatasetError
    from datasets.exceptions import DataFilesNotFoundError, DatasetNotFoundError
    from huggingface_hub import errors

    gated = isinstance(error, DatasetNotFoundError) and "is a gated dataset" in str(error)
    if gated or isinstance(error, errors.GatedRepoError):
        return UserError(
            f"The data set {repo} is gated. Ask for access on its hub page, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UserError(
            f"{repo} is neither a file nor a data set that the hub shows you. Check the spelling "
            f"({', '.join(NAMED)} or OWNER/NAME), run `hf auth login` if it is private, "
            f"or {_USE_A_FILE}."
        )
    if isinstance(error, EmptyDatasetError | DataFilesNotFoundError):
        return UserError(f"The data set {repo} has no data files. Name another, or {_USE_A_FILE}.")
    return UserError(
        f"Can't read the data set {repo} ({first_line(error)}). Try again if the connection "
        f"broke; otherwise name another, or {_USE_A_FILE}."
    )

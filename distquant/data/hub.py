"""Stream the rows of a data set on the Hugging Face Hub."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distquant.config import DataSource
from distquant.data.columns import Row
from distquant.data.retries import retrying_requests
from distquant.data.tables import parquet_rows
from distquant.errors import UserError, first_line

PREFIX = "hf://datasets/"
SHORT_NAMES = {
    "cnn_dailymail": "abisee/cnn_dailymail",
    "pileval": "mit-han-lab/pile-val-backup",
    "wikitext": "Salesforce/wikitext",
}
_DEFAULT_CONFIGS = {
    SHORT_NAMES["cnn_dailymail"]: "3.0.0",
    SHORT_NAMES["wikitext"]: "wikitext-2-raw-v1",
}
_DATASETS_SETTINGS = {
    # Each load would otherwise be reported to a download counter.
    "HF_UPDATE_DOWNLOAD_COUNTS": False,
    # The dataset viewer is a second host, which mirrors lack and streaming does not need.
    "USE_PARQUET_EXPORT": False,
    # The default is 20 tries, each of which huggingface_hub retries as well.
    "STREAMING_READ_MAX_RETRIES": 2,
    "STREAMING_OPEN_MAX_RETRIES": 2,
}
_FIRST_ANSWER_SECONDS = 10
_NAMES_LISTED = 30
_USE_A_FILE = (
    "pass a local file with --data FILE (.jsonl, .json, .txt, .csv or .parquet; "
    'for example, lines of {"text": "..."} in a .jsonl)'
)


def expand_short_name(name: str) -> str | None:
    """Return the repository that a short name such as `wikitext` stands for, or else None."""
    return SHORT_NAMES.get(name.lower().replace("-", "_"))


def read_rows(
    source: DataSource, cache_dir: str | None, *, evaluating: bool
) -> Generator[Row, None, None]:
    """Yield the rows of a hub data set's split, fetching them only as they are asked for."""
    repo = expand_short_name(source.data) or source.data.removeprefix(PREFIX)
    with _quiet_datasets(cache_dir), retrying_requests(repo):
        _check_reachable(repo)
        try:
            config = source.data_config or _DEFAULT_CONFIGS.get(repo)
            builder = _load_builder(repo, config, cache_dir)
            splits = [str(name) for name in builder.config.data_files]
            split = _choose_split(splits, source.split, evaluating, repo)
            yield from _stream_split(builder, split)
        except UserError:
            raise
        except Exception as error:  # The network and each file format have their own error types.
            raise _as_user_error(error, repo) from error


@contextmanager
def _quiet_datasets(cache_dir: str | None) -> Iterator[None]:
    """Switch off the progress bars and side requests of `datasets`, and restore them afterwards."""
    import datasets
    from huggingface_hub import constants

    with ExitStack() as undo:
        for name, value in _DATASETS_SETTINGS.items():
            undo.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, value)
        if cache_dir:
            # `datasets` fetches a data set's card without regard to its `cache_dir` argument.
            undo.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
            constants.HF_HUB_CACHE = cache_dir
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield


def _check_reachable(repo: str) -> None:
    """Refuse at once if the hub can't be reached, since `datasets` takes minutes to give up."""
    from huggingface_hub import HfApi, constants, errors

    try:
        HfApi().dataset_info(repo, timeout=_FIRST_ANSWER_SECONDS, expand=["sha"])
    except UserError:
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _as_user_error(error, repo) from error
    except Exception as error:
        raise UserError(
            f"Can't reach the data set {repo} at {constants.ENDPOINT} ({first_line(error)}). "
            f"Without the hub, {_USE_A_FILE}."
        ) from error


def _load_builder(repo: str, config: str | None, cache_dir: str | None) -> Any:
    """Return the `datasets` builder of one configuration, or refuse and list the configurations."""
    import datasets

    # Without the prefix, `datasets` would load a local folder or a builder of the same name.
    url = PREFIX + repo
    try:
        return datasets.load_dataset_builder(url, config, cache_dir=cache_dir)
    except ValueError:
        configs = datasets.get_dataset_config_names(url)
        config_is_valid = config in configs or (config is None and len(configs) < 2)
        if config_is_valid:
            raise
    problem = f"no configuration `{config}`" if config else "several configurations"
    raise UserError(f"{repo} has {problem}. Pass --data-config with one of: {_join(configs)}.")


def _stream_split(builder: Any, split: str) -> Iterator[Row]:
    """Yield the rows of one split of a `datasets` builder."""
    import datasets
    from huggingface_hub import HfFileSystem

    urls = builder.config.data_files[split]
    is_plain_parquet = builder.name == "parquet" and not builder.config.filters
    if is_plain_parquet and all(url.startswith(PREFIX) for url in urls):
        # The Parquet reader of `datasets` would fetch a whole file to give a few rows.
        for url in urls:
            # Arrow buffers each column itself, and a cache that the columns share would thrash.
            with HfFileSystem().open(url, "rb", cache_type="none") as stream:
                yield from parquet_rows(stream, url, stream.size)
        return

    dataset = builder.as_streaming_dataset(split)
    # Decoding pictures and sound needs more packages. So only a data set with JSON columns is
    # decoded, since their strings would otherwise be taken for text.
    features = dataset.features
    if features and not any(isinstance(feature, datasets.Json) for feature in features.values()):
        dataset = dataset.decode(False)
    yield from dataset


def _choose_split(splits: list[str], asked: str | None, evaluating: bool, repo: str) -> str:
    """Return the split that the user asked for, in any letter case, or else the default one."""
    if asked:
        preferred = [asked]
    elif evaluating:
        preferred = ["test", "validation"]
    else:
        preferred = ["train"]

    by_lower_case = {split.lower(): split for split in splits}
    for name in preferred:
        if name in splits:
            return name
        if name.lower() in by_lower_case:
            return by_lower_case[name.lower()]
    # Evaluation has no such fallback, since the only split may be the one that was calibrated on.
    if len(splits) == 1 and not asked and not evaluating:
        return splits[0]

    names = " or ".join(f"`{name}`" for name in preferred)
    raise UserError(f"{repo} has no split {names}. Pass --split with one of: {_join(splits)}.")


def _join(names: list[str]) -> str:
    """Join names with commas for a message, and only count those past the first few."""
    text = ", ".join(names[:_NAMES_LISTED])
    if len(names) > _NAMES_LISTED:
        text += f" and {len(names) - _NAMES_LISTED} more"
    return text


def _as_user_error(error: BaseException, repo: str) -> UserError:
    """Translate an error from `datasets` or the hub into one that names the cause and remedy."""
    from datasets.data_files import EmptyDatasetError
    from datasets.exceptions import DataFilesNotFoundError, DatasetNotFoundError
    from huggingface_hub import errors

    says_gated = isinstance(error, DatasetNotFoundError) and "is a gated dataset" in str(error)
    if says_gated or isinstance(error, errors.GatedRepoError):
        return UserError(
            f"The data set {repo} is gated. Ask for access on its hub page, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UserError(
            f"{repo} is neither a file nor a data set that the hub shows you. Check the spelling "
            f"({', '.join(SHORT_NAMES)} or OWNER/NAME), run `hf auth login` if it is private, "
            f"or {_USE_A_FILE}."
        )
    if isinstance(error, EmptyDatasetError | DataFilesNotFoundError):
        return UserError(f"The data set {repo} has no data files. Name another, or {_USE_A_FILE}.")
    return UserError(
        f"Can't read the data set {repo} ({first_line(error)}). Try again if the connection "
        f"broke; otherwise name another, or {_USE_A_FILE}."
    )

"""Downloads from the Hugging Face Hub, and says why a download failed."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_cached_repo_tree, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from nybble.checkpoint.sentence_transformers import read_modules
from nybble.core.errors import first_line
from nybble.core.process import in_daemon_thread

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
OTHER_EXPORTS = ["*/*.json", "*/*.txt", "*/*.model"]  # In onnx/, original/ and the like.
HUB_ANSWER_SECONDS = 10
UPDATE_SECONDS = 2  # For a model that could start at once from the cache.

log = logging.getLogger(__name__)
# The client warns of a repository that has none of the small files, as is usual for GGUF.
logging.getLogger(snapshot_download.__module__).addFilter(lambda record: "No files matched" not in record.getMessage())


class _NoProgressBar(tqdm):
    """Hides the bar of the small files, which are checked at every start. The client's own switch is global."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_small_files(
    name: str, revision: str | None, download_dir: str | None, has_weights: Callable[[Path], bool], patterns: list[str]
) -> str:
    """Brings a repository's configs and tokenizer up to date, and returns their folder. Offline, the cache serves."""
    snapshot = partial(
        snapshot_download, name, cache_dir=download_dir, allow_patterns=patterns, ignore_patterns=OTHER_EXPORTS
    )
    cached = None
    with suppress(FileNotFoundError):
        cached = str(snapshot(revision=revision, local_files_only=True))
    seconds = UPDATE_SECONDS if cached and has_weights(Path(cached)) else HUB_ANSWER_SECONDS
    # The client's own timeout covers neither the DNS look-up nor all of the hub's addresses together.
    answer = in_daemon_thread(lambda: HfApi().model_info(name, revision=revision, timeout=seconds))
    try:
        if not wait([answer], seconds).done:
            raise TimeoutError(f"no answer came in {seconds} s")
        answer.result()
    except Exception as error:
        if not cached:
            raise
        log.info("Using the cached copy of %s, since the hub gave none: %s.", name, _cause(error))
        return cached
    # A mirror may name a newer commit than it holds. Like transformers, take the one that a file comes from.
    if config := fetch_if_offered(name, "config.json", revision, download_dir):  # A tokenizer needs none.
        revision = config.parent.name
    folder = str(snapshot(revision=revision, tqdm_class=_NoProgressBar))
    if configs := [f"{module.path}/config.json" for module in read_modules(Path(folder)) if module.path]:
        snapshot(revision=revision, allow_patterns=configs, ignore_patterns=None, tqdm_class=_NoProgressBar)
    return folder


def fetch_if_offered(name: str, file_name: str, revision: str | None, download_dir: str | None) -> Path | None:
    with suppress(RemoteEntryNotFoundError):
        return Path(hf_hub_download(name, file_name, revision=revision, cache_dir=download_dir))
    return None


def list_files(name: str, commit: str) -> list[str]:
    return HfApi().list_repo_files(name, revision=commit)


def known_sizes(name: str, snapshot: Path, download_dir: str | None) -> dict[str, int]:
    """The size of each file of a repository, as `fetch_small_files` last saw them. This needs no network."""
    with suppress(CachedRepoTreeNotFoundError):
        listed = get_cached_repo_tree(name, revision=snapshot.name, cache_dir=download_dir)
        return {each.path: each.size for each in listed}
    present = filter(Path.is_file, snapshot.rglob("*"))
    return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in present}


def read_range(name: str, commit: str, file_name: str, start: int, stop: int) -> bytes:
    """Reads some bytes of a file without downloading it."""
    if start == stop:
        return b""
    url, headers = hf_hub_url(name, file_name, revision=commit), {"Range": f"bytes={start}-{stop - 1}"}
    headers |= build_hf_headers() | {"Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=HUB_ANSWER_SECONDS) as reply:
        hf_raise_for_status(reply)
        content, at = bytearray(), start if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in reply.iter_bytes():  # A mirror may ignore the range, and send the file from its start.
            content += chunk[max(start - at, 0) : stop - at]
            if (at := at + len(chunk)) >= stop:
                return bytes(content)
    raise ConnectionError(f"{file_name} ended early")


def fetch_files(name: str, commit: str, file_names: list[str], download_dir: str | None) -> None:
    snapshot_download(name, revision=commit, cache_dir=download_dir, allow_patterns=file_names)


def explain(error: Exception, name: str, revision: str | None) -> str:
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, HFValidationError):
        return f"There is no folder {name!r}, and it is not a hub name of the form owner/model. Check the path."
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {revision!r}. Check --revision."
    denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    if denied or isinstance(error, RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor a model that the hub offers. Check the name; if it is private, {log_in}."
        )
    return (
        f"{name} is not a readable folder, is not whole in the cache, and could not be downloaded: "
        f"{_cause(error)}. Check the name, the network and the disk, or give a local folder."
    )


def _cause(error: Exception) -> str:
    return first_line(error) or type(error).__name__

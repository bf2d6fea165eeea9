"""A repository on the Hugging Face Hub, or its copy in the cache when the Hub cannot be reached."""

import fnmatch
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from ..errors import InputError, RunError, first_line

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def split_id(source: str) -> tuple[str, str] | None:
    """The repository and the path in it, if `source` has the form owner/name[/path]."""
    found = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?", source)
    if not found or ".." in source.split("/"):
        return None
    return found[1], (found[2] or "").strip("/")


class Repository:
    """One commit's files. They appear under `folder` as they are downloaded."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._outage: Exception | None = None
        try:
            info = huggingface_hub.HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise self._refusal(error) from None
        except Exception as error:  # The client's errors share no base class with its HTTP library's.
            self._outage = error
            self.folder = self._snapshot([])
            self.files = self._cached_names()
        else:
            cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
            self.folder = cache / f"models--{name.replace('/', '--')}" / "snapshots" / str(info.sha)
            self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def download(self, *patterns: str) -> None:
        wanted = [name for name in self.files if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
        if not wanted:
            return
        absent = [name for name in wanted if not (self.folder / name).exists()]
        if absent and self._outage:
            raise self.missing(absent[0])
        self.folder = self._snapshot(list(patterns), tqdm_class=None if absent else _HiddenBar)
        # That call has left the branch's commit in the cache, for offline runs. Later files must come from the same.
        self._revision = self.folder.name

    def missing(self, what: str) -> InputError:
        if self._outage:
            return InputError(f"the cached copy of {self.name} has no {what}, and {_reason(self._outage, self.name)}")
        return InputError(f"{self.name} on the Hub has no {what}")

    def _snapshot(self, patterns: list[str], **options: Any) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=patterns,
                local_files_only=self._outage is not None,
                **options,
            )
        except Exception as error:  # As above.
            # When a file cannot be had, the client blames the connection, and keeps the Hub's answer as the cause.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            failure = self._outage or cause or error
            if self._outage or _status(failure) in (401, 403, 404):
                raise self._refusal(failure) from None
            advice = "finished files are kept, so run it again"
            raise RunError(f"the download of {self.name} failed ({first_line(failure)}); {advice}") from None
        return Path(str(folder))

    def _cached_names(self) -> list[str]:
        """The Hub's own list if the client kept it, so that a choice among the files is the one made online."""
        try:
            return [file.path for file in huggingface_hub.get_cached_repo_tree(self.name, revision=self.folder.name)]
        except Exception:  # Older clients keep none, and have neither this function nor its error.
            return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file()]

    def _refusal(self, error: BaseException) -> InputError:
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(f"{self.name} on the Hub has no branch, tag or commit named {self._revision}")
        return InputError(f"{self.name} is neither a folder here nor fully cached, and {_reason(error, self.name)}")


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _reason(error: BaseException, name: str) -> str:
    """Why the Hub gave nothing, in its own words where it has some, and what to do about it."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "the Hub is not asked while HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HFValidationError):
        return f"it is not a Hub id: {first_line(error)}"
    if not isinstance(error, errors.HfHubHTTPError):
        return f"the Hub cannot be reached: {first_line(error)}"
    words = " ".join((error.server_message or error.response.reason_phrase).split())[:400]
    answer = f'{_status(error)}, "{words}"'
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated ({answer}); ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the Hub shows no such repository ({answer}); check the spelling, or if it is private, {_LOG_IN}"
    if _status(error) in (401, 403):
        return f"the Hub refused it ({answer}); check the spelling, and with a token that may read it, {_LOG_IN}"
    return f"the Hub answered {answer}"

"""A folder, or one commit of a repository on the hub."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from ..core.errors import StartupError

_LISTING_SECONDS = 10


class Repository:
    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self.name = name
        self.revision = revision
        self.folder = Path(name).expanduser()  # of a hub repository, once `pin` has found a file
        self.is_local = self.folder.is_dir()
        self.notices: list[str] = []
        self.outage = ""  # why only the local cache can be used
        self._cache_dir = cache_dir

    @property
    def pinned_name(self) -> str:
        """With `revision`, it names the same files from any process."""
        return str(self.folder.resolve()) if self.is_local else self.name

    def pin(self, name: str) -> Path | None:
        """Fetches the first file, and fixes the commit that all others come from."""
        if self.is_local:
            return self.at_hand(name)
        try:
            file = self._download(name)
        except hub_errors.LocalEntryNotFoundError as error:
            raise self._unavailable(error.__cause__) from None
        if file:
            self.folder = file.parents[name.count("/")]
            self.revision = self.folder.name
        return file

    def file(self, name: str) -> Path | None:
        if self.is_local:
            return self.at_hand(name)
        cached = hub.try_to_load_from_cache(self.name, name, self._cache_dir, self.revision)
        if cached is not None or self.outage:  # either a path, or a note that the commit has no such file
            return Path(cached) if isinstance(cached, str) else None
        try:
            return self._download(name)
        except hub_errors.LocalEntryNotFoundError as error:
            self._note_outage(name, error.__cause__)
            return None

    def at_hand(self, name: str) -> Path | None:
        """The file, if it needs no download."""
        if self.is_local:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            cached = hub.try_to_load_from_cache(self.name, name, self._cache_dir, self.revision)
        except hub_errors.HFValidationError as error:
            raise self._unavailable(error) from None
        return Path(cached) if isinstance(cached, str) else None

    def file_names(self) -> list[str]:
        """When the hub does not answer, those in the local cache."""
        if self.is_local:
            return _names_in(self.folder)
        try:
            info = hub.model_info(self.name, revision=self.revision, timeout=_LISTING_SECONDS)
        except Exception as error:  # the hub's HTTP client has kinds of its own
            if names := self._cached_names():
                return names
            raise self._unavailable(error) from None
        return sorted(sibling.rfilename for sibling in info.siblings or ())

    def _cached_names(self) -> list[str]:
        try:
            cache = hub.scan_cache_dir(self._cache_dir)
        except hub_errors.CacheNotFound:
            return []
        commits = [commit for repo in cache.repos if repo.repo_id == self.name for commit in repo.revisions]
        for commit in commits:
            if (self.revision or "main") in (commit.commit_hash, *commit.refs):
                return _names_in(commit.snapshot_path)
        return []

    def _download(self, name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision, cache_dir=self._cache_dir))
        except hub_errors.LocalEntryNotFoundError:
            raise  # the hub did not say whether there is such a file
        except hub_errors.EntryNotFoundError:
            return None
        except (hub_errors.HFValidationError, OSError) as error:
            raise self._unavailable(error) from None

    def _note_outage(self, name: str, cause: BaseException | None) -> None:
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404:
            return  # a mirror's way to say that there is no such file
        reason = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else f"the hub failed: {' '.join(str(cause).split())}"
        self.outage = f" (only the local cache was searched, since {reason})"
        if not hub.is_offline_mode():
            self.notices.append(f"going on without {name}, which the model may or may not have{self.outage}")

    def _unavailable(self, error: BaseException | None) -> StartupError:
        return StartupError(f"cannot load {self.name}: {self._why_unavailable(error)}")

    def _why_unavailable(self, error: BaseException | None) -> str:
        match error:
            case hub_errors.GatedRepoError():
                return (
                    f"it is gated. Ask for access at huggingface.co/{self.name}, then `hf auth login` or set HF_TOKEN"
                )
            case hub_errors.RevisionNotFoundError():
                return f"it has no revision {self.revision!r}"
            case hub_errors.HFValidationError():
                return "it is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
            case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
                return "no such folder, and the hub has no such model for you. If it is private, set HF_TOKEN"
            case _ if hub.is_offline_mode():
                return "no such folder, it is not in the local cache, and HF_HUB_OFFLINE is set"
            case _:
                return f"no such folder, and the download failed: {' '.join(str(error).split())}"


def _names_in(folder: Path) -> list[str]:
    """A model's parts may lie in a subfolder, but no deeper."""
    files = [file for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    return sorted(file.relative_to(folder).as_posix() for file in files)

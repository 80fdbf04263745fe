"""Distinguishes a snapshot directory that is unmounted or moved from one that is empty."""

from pathlib import Path

from streamnb.errors import ServiceUnavailableError
from streamnb.storage.backends import Entry, FileSystemStore
from streamnb_kafka.context import AppContext


class GuardedDirectoryStore(FileSystemStore):
    """Once it has had a generation, it is unavailable whenever it has none."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._generations_path, self._had_model = Path(self.url, "generations"), False

    def _check_present(self) -> None:
        if self._generations_path.is_dir():
            self._had_model = True
        elif self._had_model:
            raise create_missing_model_error(self.url)

    def get(self, key: str) -> bytes | None:
        content = super().get(key)
        self._check_present()
        return content

    def put(self, key: str, content: bytes) -> None:
        self._check_present()
        super().put(key, content)

    def create(self, key: str, content: bytes) -> bool:
        self._check_present()
        return super().create(key, content)

    def list(self, prefix: str) -> list[Entry]:
        self._check_present()
        entries = super().list(prefix)
        self._check_present()
        return entries


def guard_store(context: AppContext) -> AppContext:
    """Return a context for a long-running process, whose directory may be absent for a while."""
    if not isinstance(store := context.repository.store, FileSystemStore):
        return context
    return AppContext(context.config, GuardedDirectoryStore(Path(store.url)))


def create_missing_model_error(store_url: str) -> ServiceUnavailableError:
    return ServiceUnavailableError(
        f"The model in {store_url} has disappeared. Restore it, or restart to learn a new one."
    )

"""Write results under fixed names in a folder that may also hold the user's files.

A ledger in the folder has the hashes of what distlm put there. A file with any other content is the user's.
"""

import hashlib
from collections.abc import Sequence

from distlm.errors import UserError
from distlm.store.digests import sha256_of
from distlm.store.folder import Folder

LEDGER = ".distlm-ledger.json"


class ResultFolder(Folder):
    """This folder replaces and deletes only the files that distlm wrote, and refuses to touch any other."""

    def __init__(
        self, folder: Folder, names: Sequence[str], option: str = "--out", later: Sequence[str] = ()
    ) -> None:
        """Refuse now if any of `names` is the user's.

        `later` are names that other code writes after the first of `names`, and which must be free till then.
        """
        super().__init__(folder.location)
        self._shown, self._option = str(folder), option
        if self._ledger().keys().isdisjoint(names):
            names = [*names, *later]
        for name in names:
            self._own_hashes(name)

    def put(self, name: str, content: bytes, *, durable: bool = True) -> None:
        # The ledger goes first and has both hashes, so that a kill leaves a known file.
        hashes = [*self._own_hashes(name), hashlib.sha256(content).hexdigest()]
        (self / LEDGER).put_json("", self._ledger() | {name: hashes})
        super().put(name, content, durable=durable)

    def delete(self, name: str) -> None:
        self._own_hashes(name)
        super().delete(name)

    def _ledger(self) -> dict[str, list[str]]:
        return self.get_json(LEDGER) if self.is_file(LEDGER) else {}

    def _own_hashes(self, name: str) -> list[str]:
        """Return the file's hash, or none if the name is free."""
        if not self.exists(name):
            return []
        if self.is_file(name) and (digest := sha256_of(self / name)) in self._ledger().get(name, ()):
            return [digest]
        raise not_replaced(self / name, self._option)


def adopt(folder: Folder, names: Sequence[str]) -> None:
    """Start a ledger with the files that are known to be from a release that kept none."""
    folder.put_json(LEDGER, {name: [sha256_of(folder / name)] for name in names if folder.is_file(name)})


def not_replaced(file: Folder, option: str = "--out") -> UserError:
    cure = f"move such files away, or choose another {option}"
    return UserError(f"{file} exists, and distlm has no record of writing what it holds; {cure}")

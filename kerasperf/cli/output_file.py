"""The file that a command writes at --output."""

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable, written_whole
from kerasperf.runtime.storage.paths import PathLike, location

_HEAD_BYTES = 512


class Output:
    """Checks at once that `path` can be written, so that no long work is lost at its end.

    It replaces only a file that has `mark` near its start, as one from the same command has.
    """

    def __init__(self, path: PathLike, mark: str) -> None:
        self.path = location(path)
        try:
            if self.path.exists() and not (self.path.is_file() and self._is_ours(mark)):
                raise InputError(
                    f"{self.path} exists, and this command did not write it. Give another --output."
                )
            check_writable(self.path.parent)
        except OSError as error:
            raise self._refusal(error) from error

    def write(self, text: str) -> None:
        try:
            with written_whole(self.path) as partial:
                partial.write_text(text, encoding="utf-8")
        except OSError as error:
            raise self._refusal(error) from error

    def _is_ours(self, mark: str) -> bool:
        with self.path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        return not head or mark.encode() in head

    def _refusal(self, error: OSError) -> InputError:
        return InputError(f"{self.path}: cannot write there: {error.strerror}.")
